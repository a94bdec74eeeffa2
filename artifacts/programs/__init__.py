"""The stored form of `cuda` and `ascend` plans."""
