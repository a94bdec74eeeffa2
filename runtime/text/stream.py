"""Turns tokens into text as they come, releasing only what can no longer change."""

from collections.abc import Sequence

from lmkiln.runtime.text.tokenizer import Tokenizer

_CONTEXT = 4  # tokens of the prompt; enough to hold its last character whole
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """A token's text depends on its neighbours: leading spaces come and go, and a character may span several.

    So new tokens are decoded behind the last ones that gave text, and the difference is what they add.
    """

    def __init__(self, tokenizer: Tokenizer, follows: Sequence[int], stops: Sequence[str]) -> None:
        self.text = ""  # only ever grows
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._anchor = list(follows[-_CONTEXT:])
        self._anchor_length = len(tokenizer.decode(self._anchor).rstrip(_INCOMPLETE))
        self._undecoded: list[int] = []
        self._held = ""  # might be the start of a stop string

    def push(self, token_ids: Sequence[int], last: bool) -> None:
        self._undecoded += token_ids
        piece = self._tokenizer.decode(self._anchor + self._undecoded)[self._anchor_length :]
        if last or (piece and not piece.endswith(_INCOMPLETE)):
            self._anchor, self._undecoded = self._undecoded, []
            self._anchor_length = len(self._tokenizer.decode(self._anchor))
            self._release(self._held + piece, last)

    def _release(self, text: str, last: bool) -> None:
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.text += text[: min(found)]
            self.stopped = True
            return
        overlaps = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - (0 if last else max(overlaps, default=0))
        self.text, self._held = self.text + text[:cut], text[cut:]
