"""Reads a checkpoint's tokenizer, chat template and generation defaults."""
