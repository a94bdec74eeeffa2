"""Every expected failure. This module imports nothing of lmkiln's, so every package may import it."""


class Error(Exception):
    """A failure whose message is meant for the user."""

    exit_code = 1


class UsageError(Error):
    """The request cannot be met as it stands: a bad argument, model, path or installation."""

    exit_code = 2


class CheckError(Error):
    """A check failed: a checksum, a probe, a kernel launch or a build."""


class MissingExtraError(UsageError):
    def __init__(self, what: str, extra: str) -> None:
        super().__init__(f"{what} is not installed. Install lmkiln's `{extra}` extra: pip install '.[{extra}]'")
