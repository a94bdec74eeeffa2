"""The `ascend` target: graphs for CANN's graph engine, on Atlas A2 and A3."""
