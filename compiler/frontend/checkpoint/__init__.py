"""Reads a checkpoint's files: its settings, its tensors and its quantised layouts."""
