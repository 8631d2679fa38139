"""One driver for each engine, behind the interface in `base`."""
