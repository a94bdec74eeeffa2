"""`response_format`: holds an answer to a JSON schema, through llguidance."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lmkiln.errors import UsageError
from lmkiln.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_BYTES = 64 << 10
_WHITESPACE = r"[\x20\x0A\x09]{1,24}"  # unbounded, it lets a model that wants to say something else pad for ever
_LOOK_BACK = 16  # tokens in which to look for the end of the free part


def grammar_for(response_format: Any) -> str | None:
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise UsageError('response_format must be an object whose type is "text", "json_object" or "json_schema".')
    described = response_format.get("json_schema") if kind == "json_schema" else {"schema": {"type": "object"}}
    if not isinstance(described, Mapping) or not isinstance(described.get("schema"), Mapping):
        raise UsageError("response_format needs json_schema.schema, a JSON Schema object.")
    try:
        schema = json.dumps(described["schema"], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The schema is not JSON: {error}.") from error
    if len(schema) > MAX_SCHEMA_BYTES:
        raise UsageError(f"The schema has {len(schema)} bytes, and may have {MAX_SCHEMA_BYTES}.")
    return _checked_grammar(schema)


@functools.lru_cache(maxsize=32)
def _checked_grammar(schema: str) -> str:
    from llguidance import LLMatcher

    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": _WHITESPACE})
    except ValueError as error:
        raise _unenforceable(str(error)) from error
    if problem := LLMatcher.validate_grammar(grammar):
        raise _unenforceable(problem)
    return grammar


def _unenforceable(problem: str) -> UsageError:
    return UsageError(f"The schema cannot be enforced: {problem.strip().splitlines()[0]:.300}")


class GrammarMatcher:
    """One answer's place in its grammar. The grammar takes hold once the answer has written `after`."""

    def __init__(self, matcher: "LLMatcher", tokenizer: Tokenizer, after: str | None) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._after = after
        self._recent: list[int] = []

    def copy(self) -> "GrammarMatcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, or None if any may."""
        if self._after:
            return None
        mask = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else mask  # the next token reports it

    def completed_by(self, token: int) -> bool:
        if self._after:
            self._recent = [*self._recent[-_LOOK_BACK:], token]
            if self._after in self._tokenizer.decode(self._recent, skip_special_tokens=False):
                self._after = None
            return False
        if not self._matcher.consume_token(token):
            raise _unenforceable(self._matcher.get_error())
        return self._matcher.is_stopped()


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Indexing that takes about a second, so a model has just one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_ids: Sequence[int]) -> None:
        from llguidance import LLTokenizer

        self._tokenizer = tokenizer
        try:
            self._index = LLTokenizer(tokenizer.to_json(), max(vocabulary, tokenizer.size), list(end_ids))
        except ValueError as error:
            raise UsageError(f"response_format cannot be used with this model's tokenizer: {error}") from error

    def start(self, grammar: str, after: str | None) -> GrammarMatcher:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._index, grammar, log_level=0)
        if matcher.is_error():
            raise _unenforceable(matcher.get_error())
        return GrammarMatcher(matcher, self._tokenizer, after)
