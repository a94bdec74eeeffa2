"""Sampling parameters, logits processors and the sampler."""
