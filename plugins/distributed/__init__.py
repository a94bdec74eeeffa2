"""Collectives and torchrun's environment, which calibration and inference share."""
