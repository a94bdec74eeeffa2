"""Finds tool calls in an answer, alike however the text is cut into pieces. What is not a whole call stays text."""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from lmkiln.runtime.text.reasoning_parser import Section


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFinder(Protocol):
    def push(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls that this piece adds."""


class TaggedCalls:
    """Calls between two tags, anywhere in the text. `read` turns what lies between them into a call's object."""

    def __init__(self, opening: str, closing: str, read: Callable[[str], Any] = json.loads) -> None:
        self._opening, self._closing, self._read = opening, closing, read
        self._text = Section(opening, trim_start=False)
        self._call: str | None = None  # as written, its opening tag included

    def push(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, calls = "", list[ToolCall]()
        while True:
            if self._call is None:
                before, rest = self._text.push(piece, last)
                text += before
                if rest is None:
                    return text, calls
                self._call, piece = "", rest
            searched = max(len(self._call) - len(self._closing) + 1, 0)
            self._call += piece
            found = self._finished_call(self._call, searched, last)
            if found is None:
                return text + self._call if last else text, calls
            calls.append(found[0])
            piece, self._call, self._text = found[1], None, Section(self._opening, trim_start=True)

    def _finished_call(self, written: str, searched: int, last: bool) -> tuple[ToolCall, str] | None:
        """The call and what follows it. An argument may hold the closing tag, and the last call may lack it."""
        start = written.index(self._opening) + len(self._opening)
        end = written.find(self._closing, max(start, searched))
        while end >= 0:
            if call := self._call_in(written[start:end]):
                return call, written[end + len(self._closing) :]
            end = written.find(self._closing, end + 1)
        return (call, "") if last and (call := self._call_in(written[start:])) else None

    def _call_in(self, body: str) -> ToolCall | None:
        try:
            return _as_call(self._read(body))
        except (ValueError, RecursionError):
            return None


class BareCalls:
    """An answer that is nothing but calls to these tools, as JSON objects. Any other goes on to `otherwise`."""

    def __init__(self, names: Collection[str], otherwise: CallFinder | None = None) -> None:
        self._names = names
        self._otherwise = otherwise
        self._held: str | None = ""

    def push(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        if self._held is not None:
            self._held += piece
            if self._held.lstrip()[:1] in "{":
                if not last:
                    return "", []
                if calls := self._calls_in(self._held.strip()):
                    return "", calls
            piece, self._held = self._held, None
        return self._otherwise.push(piece, last) if self._otherwise else (piece, [])

    def _calls_in(self, text: str) -> list[ToolCall]:
        calls = []
        try:
            while text:
                value, end = json.JSONDecoder().raw_decode(text)
                calls.append(_as_call(value))
                text = text[end:].lstrip("; \n")
        except (ValueError, RecursionError):
            return []
        return calls if all(call.name in self._names for call in calls) else []


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # some models quote the object
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    return ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
