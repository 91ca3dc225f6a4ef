from tapconv.compat._torchsparse.data import sparse_quantize

__all__ = ["sparse_quantize"]
