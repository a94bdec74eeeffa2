"""The interface of whatever drafts tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from lmkiln.runtime.core.request import Request


class Proposer(ABC):
    """Guesses how decoding requests go on. A wrong guess costs only time."""

    depth: int  # how many tokens it drafts, unless `--speculate auto` chooses
    most_requests: int | None = None  # in one step

    def confidence(self, request: Request) -> int | None:
        """A grade, under which the acceptance of its next draft is counted. None if it has nothing to draft.

        The request's last token may not have reached the host yet.
        """
        return 0

    def is_behind(self, request: Request) -> bool:
        """Whether it must first read a prompt, which takes far longer than a draft."""
        return False

    @abstractmethod
    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        """Up to `counts[i]` guesses at the next tokens of `requests[i]`, whose pages have room for them."""
