"""The rows of points in a default `DataLoader`."""

import collections
import io
import types

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils import collate as pytorch

import tapconv
from tapconv import functional as F

Item = collections.namedtuple("Item", "rows x")


def make_scans(device="cpu"):
    scans = [(torch.rand(60, 3, dtype=torch.float64) * size).to(device) for size in (2, 3, 4)]
    scans[1][7] = torch.nan
    return scans


def voxelized(scans):
    return [tapconv.voxelize(scan, 1, (0, 0, 0, 4, 4, 4)) for scan in scans]


def assert_points_find_their_cells(x, rows, scans):
    assert rows.shape == (3, 60) and rows.dtype is torch.int32
    for sample, scan in enumerate(scans):
        finite = scan.isfinite().all(1)
        assert x.coords[rows[sample][finite]].tolist() == [[sample, *cell] for cell in scan[finite].floor().tolist()]
        assert (rows[sample][~finite] == -1).all()


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_rows_become_those_of_the_batch(start):
    scans, workers = make_scans(), {"num_workers": 1, "multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(voxelized(scans), 3, **(workers if start else {}))
    for _ in range(2):
        [(x, rows)] = loader
        assert_points_find_their_cells(x, rows, scans)


def test_rows_are_found_anywhere_in_an_item(device):
    scans, items = make_scans(device), []
    for scan, (x, rows) in zip(scans, voxelized(scans), strict=True):
        coarse = F.max_pool(x, 2)
        found = F.find_rows(coarse, torch.nn.functional.pad(scan, (1, 0)), 2)
        items.append({"fine": Item(rows, x), "found": found, "coarse": [coarse], "labels": torch.arange(60), "id": "a"})
    batch = default_collate(items)
    assert_points_find_their_cells(batch["fine"].x, batch["fine"].rows, scans)
    assert_points_find_their_cells(batch["coarse"][0], batch["found"], [scan / 2 for scan in scans])
    assert batch["labels"].tolist() == [list(range(60))] * 3 and batch["id"] == ["a"] * 3


def test_saved_rows_are_moved_too():
    scans, file = make_scans(), io.BytesIO()
    torch.save(voxelized(scans), file)
    file.seek(0)
    assert_points_find_their_cells(*default_collate(torch.load(file, weights_only=True)), scans)


def test_rows_without_their_sparse_tensor_stay_within_their_scan():
    items = [(x.dense(), rows) for x, rows in voxelized(make_scans())]
    assert default_collate(items)[1].tolist() == [rows.tolist() for _, rows in items]


@pytest.mark.parametrize("copy", [torch.Tensor.long, torch.Tensor.clone, lambda rows: rows.cpu().numpy()])
def test_a_copy_of_the_rows_is_refused(copy, device):
    with pytest.raises(ValueError, match="return the rows as they are"):
        default_collate([(x, copy(rows)) for x, rows in voxelized(make_scans(device))])


def test_labels_and_counts_are_not_taken_for_rows(device):
    items = [(x, rows % 8, torch.tensor(len(x) - 1)) for x, rows in voxelized(make_scans(device))]
    _, labels, counts = default_collate(items)
    assert labels.tolist() == [item[1].tolist() for item in items]
    assert counts.tolist() == [len(item[0]) - 1 for item in items]


def test_rows_are_not_mixed_with_other_tensors(device):
    first, (x, rows), _ = voxelized(make_scans(device))
    with pytest.raises(ValueError, match="another tensor in place of the rows"):
        default_collate([first, (x, rows.clone())])


def test_rows_are_moved_within_a_programs_own_collation(device, monkeypatch):
    monkeypatch.setitem(pytorch.default_collate_fn_map, torch.Tensor, lambda parts, **_: torch.cat(parts))
    scans = make_scans(device)
    x, rows = default_collate(voxelized(scans))
    assert_points_find_their_cells(x, rows.view(3, 60), scans)


def test_other_batches_are_pytorchs_own():
    reads = []

    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    def outcome(collate, item):
        reads.clear()
        batch = collate([item, item])
        return list(reads), type(batch), repr(batch)

    def without_tapconv(items):
        functions = pytorch.default_collate_fn_map.items()
        return pytorch.collate(items, collate_fn_map={k: f for k, f in functions if "tapconv" not in f.__module__})

    leaves = [torch.arange(3), torch.ones(2).numpy(), "ab", b"c", 1, 0.5, torch.Size([2]), ()]
    mappings = [kind({"a": leaves}) for kind in (dict, collections.OrderedDict, types.MappingProxyType, Lazy)]
    for item in *leaves, *mappings, leaves, tuple(mappings), Item(leaves, mappings), collections.deque(mappings):
        assert outcome(default_collate, item) == outcome(without_tapconv, item)
