"""For parsers of streamed text, which must hold back what may be the start of a marker."""

from collections.abc import Iterable


def unfinished_from(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` begins that more text could turn into a marker; `len(text)` if there is none."""
    earliest = len(text)
    for marker in markers:
        index = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while index >= 0 and not marker.startswith(text[index:]):
            index = text.find(marker[0], index + 1, earliest)
        if index >= 0:
            earliest = index
    return earliest
