"""The adapter for the convolutions of TileOPs."""
