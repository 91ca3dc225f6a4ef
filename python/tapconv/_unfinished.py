"""Keeping a model from using part of a run of layers that `fuse` has merged."""

from typing import Any, NoReturn


class Unfinished:
    """What the first layer of a merged run returns, and only the run's next layer accepts.

    A convolution that has taken over the layers after it does not give its own result. So each of those layers has a
    mark, the value travels with the marks that it has yet to pass, and the last layer releases it.
    """

    __slots__ = ("marks", "value")

    def __init__(self, value: Any, marks: tuple[str, ...]) -> None:
        self.value = value
        self.marks = marks

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse_part()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse_part()

    def __add__(self, other: object) -> NoReturn:
        refuse_part()

    __radd__ = __add__


def passed(x: Any, mark: str) -> Any:
    """`x` after the layer with this mark."""
    if type(x) is not Unfinished or (marks := x.marks)[0] != mark:
        refuse_part()
    return x.value if len(marks) == 1 else Unfinished(x.value, marks[1:])


def refuse_part() -> NoReturn:
    raise RuntimeError(
        "tapconv.fuse has merged a convolution with the batch norm, addition or activation after it, but only some of "
        "those layers were called, as by a slice or a child of their container, or a hook read a result between them: "
        "before fusing, add the hook, or make each part that is called by itself a separate attribute of the model"
    )
