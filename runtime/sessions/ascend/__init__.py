"""Runs `ascend` plans through pyACL."""
