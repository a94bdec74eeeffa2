"""The compile pipeline. `stages.py` lists its stages in order."""
