"""The checks of `lmkiln verify`, and the comparison with transformers."""
