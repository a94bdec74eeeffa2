"""Drafts by looking up a request's last few tokens in its own prompt and answer. It needs no weights."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from lmkiln.artifacts.plans import VERIFIED_TOKENS
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.speculation.proposer import Proposer

_LENGTHS = (2, 3, 4, 8, 16)  # of the matches that it tries. The longest that is found grades the draft


class NgramProposer(Proposer):
    """Each token becomes one character, so that `str.rfind` does the search, and there is no index to keep."""

    depth = VERIFIED_TOKENS - 1

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def confidence(self, request: Request) -> int | None:
        return self._match(request)[0] or None

    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        drafts = []
        for request, count in zip(requests, counts, strict=True):
            length, end = self._match(request)
            # What follows a recent match may run into the present, and is then taken to repeat.
            drafts.append((request.token_ids[end : end + count] * count)[:count] if length else [])
        return drafts

    def _match(self, request: Request) -> tuple[int, int]:
        """The length of the longest ending that has come before, and where it last ended."""
        text = self._texts.get(request, "")
        self._texts[request] = text = text + "".join(map(chr, request.token_ids[len(text) :]))
        longest, end = 0, len(text) - 1
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            longest, end = length, start + length
        return longest, end
