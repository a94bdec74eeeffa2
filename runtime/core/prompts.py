"""From what a user gives to checked token ids. The server does this in its HTTP process, away from the decode loop."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkiln.errors import PromptTooLongError, UsageError
from lmkiln.runtime.multimodal.inputs import PlacedImage
from lmkiln.runtime.text.chat_template import Messages
from lmkiln.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmkiln.runtime.multimodal.prompts import ImagePrompter


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    continued: bool  # the answer goes on with this text, rather than beginning a message of its own
    images: Sequence[PlacedImage] = ()
    adapter: str | None = None  # by name


@dataclass(frozen=True)
class Prompter:
    """Tokenises and checks the prompts of one model."""

    tokenizer: Tokenizer | None
    context: int
    vocabulary: int
    images: "ImagePrompter | None" = None

    def continuation(self, prompt: str | Sequence[int]) -> Prompt:
        """Special tokens count here, since whoever writes raw text writes the template too."""
        ids = self.require_tokenizer().encode(prompt, limit=self.context) if isinstance(prompt, str) else prompt
        return Prompt(self.checked_ids(ids, room=1), continued=True)

    def chat(
        self, messages: Messages, variables: Mapping[str, Any] | None = None, continues: bool = False, **options: Any
    ) -> Prompt:
        """The arguments are those of `Tokenizer.encode_chat`."""
        tokenizer = self.require_tokenizer()

        def encode(marked: Messages) -> list[int]:
            return tokenizer.encode_chat(
                marked, variables=variables, limit=self.context, continues=continues, **options
            )

        ids, images = self.images.encode(messages, encode, self.context) if self.images else (encode(messages), [])
        return Prompt(self.checked_ids(ids, room=1), continued=continues, images=images)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError("This artifact's model had no tokenizer.json, so it takes and gives only token ids.")
        return self.tokenizer

    def checked_ids(self, token_ids: Any, room: int) -> list[int]:
        """`room` is how many tokens must still fit after them."""
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(ids, Sequence) or not all(issubclass(kind, numbers.Integral) for kind in set(map(type, ids))):
            raise UsageError(f"A prompt is text or a list of token ids, not {token_ids!r:.60}.")
        if not ids:
            raise UsageError("The prompt is empty.")
        if len(ids) + room > self.context:
            message = f"The prompt has {len(ids)} tokens, but the context holds {self.context}"
            raise PromptTooLongError(message + (", the answer included." if room else "."), len(ids), self.context)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise UsageError(f"The token id {token} is outside the model's vocabulary of {self.vocabulary}.")
        return list(map(int, ids))
