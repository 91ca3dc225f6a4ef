"""Which back end serves a device, and what the operations need of each."""
