"""The CLI's commands, one to a module. Heavy imports wait inside them, so that `--help` is instant."""
