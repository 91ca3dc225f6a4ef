from metal_support import check_case, every_precision
from problems import Case, cases


@every_precision
@cases(Case(300, 16, 24), Case(300, 16, 24, distinct=200), Case(300,33,70,stride=2,padding=1))
def test_layers(case, precision):
    check_case(case, precision)
