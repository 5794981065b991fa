"""Work that Lightning spreads over the devices, and the store of its results."""
