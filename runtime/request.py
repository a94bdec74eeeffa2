"""One prompt on its way to a completion."""

import random
from collections.abc import Collection, Sequence

from lmkiln.runtime.sampling import Sampling
from lmkiln.runtime.scheduler import Job
from lmkiln.runtime.text.stream import TextStream


class Request(Job):
    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, context: int, end_ids: Collection[int], text: TextStream | None
    ) -> None:
        super().__init__(length=len(prompt), max_length=min(context, len(prompt) + (sampling.max_tokens or context)))
        self.token_ids = list(prompt)  # grows as sampled tokens reach the host
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.random = random.Random(None if sampling.seed is None else int(sampling.seed) % 2**64)
        self.text = text
        self.finish_reason: str | None = None
        self._end_ids = () if sampling.ignore_eos else end_ids

    def accept(self, token: int) -> None:
        self.token_ids.append(token)
        ended = token in self._end_ids
        full = len(self.token_ids) == self.max_length
        if self.text is not None:
            self.text.push([] if ended else [token], last=ended or full)
            ended = ended or self.text.stopped
        if ended or full:
            self.finish_reason = "stop" if ended else "length"
