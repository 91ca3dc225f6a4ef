"""What the adapters for torchsparse 1.4 and 2.x share."""
