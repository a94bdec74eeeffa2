"""Lowers a fused graph to a plan, from shapes alone."""
