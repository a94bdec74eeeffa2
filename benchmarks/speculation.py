"""What speculation costs and gains, each against plain decoding in the same run.

python -m benchmarks.speculation ARTIFACT           on any weights, with drafts whose acceptance is simulated
python -m benchmarks.speculation ARTIFACT --text    on real weights, with the artifact's own proposers
"""

import argparse
import dataclasses
import gc
import inspect
import json
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import lmkiln
from lmkiln.artifacts import plans
from lmkiln.plugins.cuda.timing import time_runs
from lmkiln.runtime.core.loop import Loop
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.speculation.policy import Policy
from lmkiln.runtime.core.speculation.proposer import Proposer
from lmkiln.runtime.core.speculation.speculator import Speculator
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.loader import LoadedModel, load_model
from lmkiln.runtime.sampling.base import Choices, Row, Sampler
from lmkiln.runtime.sampling.params import SamplingParams

PROMPT, ANSWER, ROUNDS = 512, 512, 3
PASSAGE = (
    "The harbour library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve books at a "
    "time, and may renew each of them twice, unless another reader has asked for it. The reading room on the second "
    "floor is kept silent, and has forty desks, each with a lamp and a socket. Maps stay in the building."
)
EDITS = [
    f"Repeat this text exactly, but write Sundays in the place of Saturdays.\n\n{PASSAGE}",
    f"Quote this notice in full, word for word.\n\n{PASSAGE}",
    f"Rename `tokens` to `count` in this code.\n\n```python\n{inspect.getsource(plans.window_span)}```",
]
CHATS = ["Why is the sky blue?", "Suggest a plan for a day in Lisbon.", "Explain how a refrigerator works."]


class Foretold(Sampler):
    """Does all the work of sampling, but token 0 always wins. So a proposer can be right as often as it is told to."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler.vocabulary)
        self._sampler = sampler

    def choose(self, logits: torch.Tensor, rows: Sequence[Row]) -> Choices:
        logits[:, 0] = 1000
        return self._sampler.choose(logits, rows)


class Simulated(Proposer):
    """Each of its tokens is right with one chance. It takes no time, as `ngram` takes next to none."""

    def __init__(self, right: float) -> None:
        self._right, self._random = right, random.Random(0)

    def propose(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        return [[int(self._random.random() >= self._right) for _ in range(count)] for count in counts]


def step_ms(model: LoadedModel, context: int, tokens: int) -> float:
    """On the device: one sequence's step, and the sampling of its rows."""
    executor = model.executor
    pages = list(range(plans.pages_for(context + tokens, executor.plan.page_size)))
    seq, rows = SeqSlice([1] * tokens, context, pages, tokens, slot=0), [Row(SamplingParams(), 0.0)] * tokens
    executor.forward(Batch([seq]))
    batch = Batch([dataclasses.replace(seq, known_pages=len(pages))])
    seconds = time_runs(
        lambda: [model.sampler.choose(executor.forward(batch), rows) for _ in range(20)], executor.device, 5
    )
    return 1e3 * statistics.median(seconds) / 20


def tokens_per_s(model: LoadedModel, loop: Loop, clients: int) -> float:
    """Over the wall time from the first token to the last."""
    vocabulary, sampling = model.sampler.vocabulary, SamplingParams(max_tokens=ANSWER if clients == 1 else ANSWER // 2)
    for _ in range(clients):
        loop.add(Request(random.choices(range(vocabulary), k=PROMPT), sampling, model.executor.context, (), None))
    while not (first := loop.step()):
        pass
    start = time.perf_counter()
    while loop.busy:
        loop.step()
    return (clients * sampling.max_tokens - len(first)) / (time.perf_counter() - start)


def simulate(artifact: Path) -> None:
    model = load_model(artifact)
    gc.freeze()  # as the server does
    for context in (512, 16_000):
        plain, four, eight = (step_ms(model, context, tokens) for tokens in (1, 4, 8))
        report(context=context, step_ms=plain, verifying_4=four / plain, verifying_8=eight / plain)
    # One answer's speed varies by 6% with the luck of its drafts.
    for right, clients, rounds in [(0.7, 1, 10), (0.7, 8, 2), (0, 1, 2), (0, 64, 2), (0, 256, 1)]:
        speculators = None, Speculator(Simulated(right), Policy(), model.executor.plan.max_sequences)
        loops = [Loop(model.executor, Foretold(model.sampler), True, speculator=each) for each in speculators]
        speeds = [[tokens_per_s(model, loop, clients) for loop in loops] for _ in range(rounds)]
        plain, auto = map(statistics.harmonic_mean, zip(*speeds, strict=True))
        report(right=right, clients=clients, plain_tokens_per_s=plain, auto=auto / plain)


def on_text(artifact: Path, modes: Sequence[str]) -> None:
    speeds = {}
    for mode in ("off", *modes):
        with lmkiln.load(artifact, speculate=mode, enable_prefix_caching=False, cache_max_entry_count=0.05) as engine:
            for kind, questions in (("edits", EDITS), ("chat", CHATS)):
                chats = [[{"role": "user", "content": question}] for question in questions]
                engine.chat(chats[0], max_tokens=8)
                start = time.perf_counter()
                done = [engine.chat(chat, max_tokens=ANSWER, temperature=0) for chat in chats * ROUNDS]
                speeds[mode, kind] = sum(len(each.token_ids) for each in done) / (time.perf_counter() - start)
                accepted = sum(each.accepted_tokens for each in done) / max(
                    sum(each.drafted_tokens for each in done), 1
                )
                speed = speeds[mode, kind]
                report(
                    speculate=mode,
                    prompts=kind,
                    tokens_per_s=speed,
                    ratio=speed / speeds["off", kind],
                    accepted=accepted,
                )


def report(**figures: object) -> None:
    print(json.dumps({name: round(x, 3) if isinstance(x, float) else x for name, x in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--text", nargs="*", metavar="MODE", help="of --speculate [default: ngram auto]")
    arguments = parser.parse_args()
    if arguments.text is None:
        simulate(arguments.artifact)
    else:
        on_text(arguments.artifact, arguments.text or ("ngram", "auto"))


if __name__ == "__main__":
    main()
