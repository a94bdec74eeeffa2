"""From a checkpoint to the IR, without building a torch model or running the checkpoint's code."""
