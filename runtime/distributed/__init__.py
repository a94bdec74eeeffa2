"""Tensor parallelism at run time. Rank 0 leads: it runs the engine, and tells the other ranks each step."""
