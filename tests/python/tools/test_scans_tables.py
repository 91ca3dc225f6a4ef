"""Text scans as programs, spreadsheets and people write them."""

import re

import numpy as np
import pytest

from tapconv.scans import ScanError

CLEAN = "1.5,-2.25,0.125,7\n4.1,5.5,-6.75,9\n0.5,1.5,2.5,200\n"
POINTS = np.array([[1.5, -2.25, 0.125, 7], [4.1, 5.5, -6.75, 9], [0.5, 1.5, 2.5, 200]], np.float32)
SPACED = CLEAN.replace(",", " ")
HEADED = "x,y,z,intensity\n" + CLEAN
QUOTED = re.sub(r"[^,\n]+", r'"\g<0>"', HEADED)

FORMS = {
    "commas": CLEAN,
    "spaces": SPACED,
    "aligned": SPACED.replace(" ", "   ").replace("\n", " \n  "),
    "tabs": HEADED.replace(",", "\t"),
    "comma and space": HEADED.replace(",", ", "),
    "crlf": HEADED.replace("\n", "\r\n"),
    "no last line end": HEADED.rstrip(),
    "semicolons and decimal commas": HEADED.replace(",", ";").replace(".", ","),
    "spaces and decimal commas": SPACED.replace(".", ","),
    "quoted": QUOTED,
    "quoted decimal commas": QUOTED.replace(".", ","),
    "title": "Survey of 3 May,,,\n,,,\n" + HEADED,
    "title alone": "Room scan\n\n" + SPACED,
    "units row": HEADED.replace("intensity\n", "intensity\nm,m,m,dB\n"),
    "units in names": "X (m) Y (m) Z [m] Intensity\n" + SPACED,
    "blank rows": HEADED.replace("\n", "\n\n,,,\n"),
    "trailing separators": HEADED.replace("\n", ",,\n"),
    "some trailing separators": HEADED.replace("7\n", "7,\n"),
    "empty first column": "".join(f",{line}\n" for line in HEADED.splitlines()),
    "labels without a header": "".join(f"P{i},{line},wall\n" for i, line in enumerate(CLEAN.splitlines())),
    "count": "3\n" + SPACED,
    "two counts": "1\n" + SPACED.replace("7\n", "7\n2\n"),
    "cloudcompare": "//X Y Z Intensity\n3\n" + SPACED,
    "comments": "# made by a scanner\n# x y z i\n" + SPACED + "# end\n",
    "another order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in HEADED.upper().splitlines()),
    "row index": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(HEADED.splitlines())),
    "labels": "".join(f"{'wall' if i else 'kind'},{line}\n" for i, line in enumerate(HEADED.splitlines())),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_points(read, form, encoding):
    np.testing.assert_array_equal(read("scan.txt", FORMS[form].encode(encoding)), POINTS)


@pytest.mark.parametrize("suffix", ["xyz", "csv", "tsv", "PTS"])
def test_a_missing_value_is_nan(read, suffix):
    np.testing.assert_array_equal(read(f"a.{suffix}", b"1,2,3,4\n5,6,7,\n"), [[1, 2, 3, 4], [5, 6, 7, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\n" + SPACED, "promises 2 points, but the file holds 3"),
        ("4\n" + SPACED, "truncated"),
        ("x,y,z\n", "no points"),
        ("a,b,c,d\n" + CLEAN, "name them x, y and z"),
        ("x,y,z\n" + CLEAN, "has 3 names, but the points 4 values"),
        (HEADED.replace("4.1", "four"), "line 3 is not all numbers: it has 'four'"),
        (HEADED.replace("4.1", "#DIV/0!"), "line 3 is not all numbers"),
        ("1.5m,2,3,4\n2.5m,3,4,5\n", "line 1 is not all numbers"),
        ('"500,000.5",2,3,4\n"500,001.5",3,4,5\n', "line 1 is not all numbers"),
        ("1.5 oops 3\n4 5 6\n7 8 9\n", "line 1 is not all numbers"),
        ("1.5 2\n4 5 6\n7 8 9\n", "line 2 has 3 values, not 2"),
        (SPACED + "1 2\n", "truncated: line 4 has 2 values"),
        ("1,234\t5,678\t9,012\n", "decimals or thousands"),
        ("1,234;5.5;6\n", "decimals or thousands"),
        ("1.234,5;1,5;2,5;3\n1,5;1,5;2,5;3\n", "'1.234,5' may set off"),
        ("".join(f"{i},1.5,2.5,3.5\n" for i in range(9)), "number the points"),
        ("0,1,2,3\n" + CLEAN * 2, "number the columns"),
        (",0,1,2\n0,1.5,2.5,3.5\n1,4.5,5.5,6.5\n", "number the columns"),
        (",0,1,3\n7,1,2,3\n2,4,5,6\n", "number the columns"),
        ("0,1,2,3\n1.5,2.5,3.5,7\n", "number the columns"),
        ("0,1,2\n10,20,30\n", "number the columns"),
        ("0,1.5,2.5,3.5\n1,4.5,5.5,6.5\n", "number the points"),
        (",a,b,c\n7,1.5,2.5,3.5\n2,4.5,5.5,6.5\n", "name them x, y and z"),
        ("1.5,,3.5,7\n4.5,,6.5,8\n", "column 2 may be a position"),
        (",2.5,3.5,7\n,5.5,6.5,8\n", "column 1 may be a position"),
        ("1.5D+00 2.5 3.5 1\n4.5D+00 5.5 6.5 2\n", "column 1 may be a position"),
        ("wall,1.5,2.5,n.d.,7\nwall,4.5,5.5,n.d.,8\n", "column 4 may be a position"),
    ],
)
def test_doubts_and_damage_are_named(read, text, message):
    with pytest.raises(ScanError, match=message):
        read("scan.csv", text.encode())
