"""Continuous batching: requests, the scheduler, the block manager and the engine loop."""
