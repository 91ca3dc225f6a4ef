"""The classes by which a TileOPs operator tells what it ran."""
