"""The one type of cumm's that a pickled spconv layer holds."""


class Activation:
    """The number of a layer's fused activation, which is zero for none. pybind11 pickles it as the object's state."""

    value = 0

    def __getstate__(self) -> int:
        return self.value

    def __setstate__(self, value: int) -> None:
        self.value = value
