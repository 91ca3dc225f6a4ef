from tapconv.compat._torchsparse.tensor import make_ntuple

__all__ = ["make_ntuple"]
