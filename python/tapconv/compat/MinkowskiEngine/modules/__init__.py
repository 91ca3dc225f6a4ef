from tapconv.compat.MinkowskiEngine.modules import resnet_block

__all__ = ["resnet_block"]
