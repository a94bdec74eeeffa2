"""Splits a model's thinking from its answer, alike however the text is cut into pieces."""

from lmkiln.runtime.text.partial_match import unfinished_from

THINK, END_THINK = "<think>", "</think>"


class Section:
    """The text before a marker, without the white space just before that marker."""

    def __init__(self, marker: str, trim_start: bool) -> None:
        self._marker = marker
        self._trimming = trim_start
        self._held = ""

    def push(self, piece: str, last: bool) -> tuple[str, str | None]:
        """What is now known to belong to it; and once the marker has come, all the rest, from that white space on."""
        text = self._held + (piece.lstrip() if self._trimming else piece)
        self._trimming &= not text
        if (index := text.find(self._marker)) >= 0:
            own = text[:index].rstrip()
            return own, text[len(own) :]
        own = text if last else text[: unfinished_from(text, [self._marker])].rstrip()
        self._held = text[len(own) :]
        return own, None


class ReasoningSplitter:
    """Thinking is what lies between the think tags at an answer's start. The template may have written the first.

    So a model whose thinking is turned off, and which writes no tag, has all of its text counted as the answer.
    """

    def __init__(self, opened: bool) -> None:
        self._opened = opened
        self._start: str | None = ""  # until it shows whether the answer begins with a tag
        self._thinking: Section | None = None
        self._trimming = False

    def push(self, piece: str, last: bool) -> tuple[str, str]:
        """The thinking and the answer that this piece adds."""
        if self._start is not None:
            self._start += piece
            start = self._start.lstrip()
            if THINK.startswith(start) and start != THINK and not last:
                return "", ""
            piece, self._start = start.removeprefix(THINK) if start.startswith(THINK) else self._start, None
            if self._opened or start.startswith(THINK):
                self._thinking = Section(END_THINK, trim_start=True)
        thought = ""
        if self._thinking is not None:
            thought, rest = self._thinking.push(piece, last)
            if rest is None:
                return thought, ""
            piece, self._thinking, self._trimming = rest.lstrip().removeprefix(END_THINK), None, True
        if self._trimming:
            piece = piece.lstrip()
            self._trimming = not piece
        return thought, piece
