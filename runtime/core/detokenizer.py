"""Turns tokens into text as they come, releasing only what can no longer change."""

import itertools
from collections.abc import Sequence

from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.text.partial_match import unfinished_from
from lmkiln.runtime.text.tokenizer import Tokenizer

_CONTEXT = 4  # tokens of the prompt; enough to hold its last character whole
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Incremental detokenisation, with stop strings.

    A token's text depends on its neighbours: leading spaces come and go, and a character may span several. So new
    tokens are decoded behind the last ones that gave text, and the difference is what they add.
    """

    def __init__(self, tokenizer: Tokenizer, follows: Sequence[int], sampling: SamplingParams) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = sampling.stop
        self._keeps_stop = sampling.include_stop_str_in_output
        sought = "\0".join([*sampling.stop, *sampling.markers])  # a special token must show in order to be found
        specials = tokenizer.special_tokens if sampling.skip_special_tokens else {}
        self._hidden = {token for token, text in specials.items() if text not in sought}
        latest_first = (token for token in reversed(follows) if token not in self._hidden)
        self._anchor = list(itertools.islice(latest_first, _CONTEXT))[::-1]
        self._anchor_length = len(self._decode(self._anchor).rstrip(_INCOMPLETE))
        self._undecoded: list[int] = []
        self._held = ""  # might be the start of a stop string
        self._released: list[str] = []

    def take(self) -> str:
        """The text that has been released since the last call."""
        text, self._released = "".join(self._released), []
        return text

    def push(self, token_ids: Sequence[int], last: bool, may_stop: bool = True) -> None:
        self._undecoded += [token for token in token_ids if token not in self._hidden]
        piece = self._decode(self._anchor + self._undecoded)[self._anchor_length :]
        if last or (piece and not piece.endswith(_INCOMPLETE)):
            self._anchor, self._undecoded = self._undecoded, []
            self._anchor_length = len(self._decode(self._anchor))
            self._released.append(self._before_stop(piece, last) if self._stops and may_stop else piece)

    def _before_stop(self, piece: str, last: bool) -> str:
        text = self._held + piece
        if found := [(index, len(stop)) for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            index, size = min(found)
            return text[: index + size * self._keeps_stop]
        cut = len(text) if last else unfinished_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)
