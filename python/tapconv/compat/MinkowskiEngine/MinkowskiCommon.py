"""The bases of layers and of networks."""

from tapconv.nn._hooks import FeatureHooks


class MinkowskiModuleBase(FeatureHooks):
    pass


class MinkowskiNetwork(FeatureHooks):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
