"""Replays an artifact's probes on the real device, and refuses a plan that does not give their logits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lmkiln.artifacts.plans import pages_for
from lmkiln.artifacts.probes import Probe, row_errors, sketch
from lmkiln.errors import CheckError, UsageError
from lmkiln.runtime.executors.base import Chunk, Executor

_DECODED = 4  # tokens at each probe's end
_CHECKED = 16  # tokens at the end of a prefill chunk; they attend to all the others


class _Span(NamedTuple):
    """Tokens [start, end) of a probe, in one step."""

    probe: Probe
    start: int
    end: int
    pages: Sequence[int]

    @property
    def outputs(self) -> int:
        return min(self.end - self.start, _CHECKED)


def replay_probes(executor: Executor, probes: Sequence[Probe], tolerance: float) -> float:
    """The worst row's error."""
    worst = 0.0
    for what, spans in _steps(executor, probes):
        logits = executor.forward(
            [Chunk(s.probe.token_ids[s.start : s.end], s.start, s.pages, s.outputs) for s in spans]
        )
        expected = torch.cat([span.probe.expected[span.end - span.outputs : span.end] for span in spans])
        error = float(row_errors(sketch(logits), expected).max())
        if error > tolerance:
            raise CheckError(
                f"The plan {executor.key} failed its probes on {executor.device} in {what}: its logits are off by "
                f"{error:.3g} of their size, where {tolerance:.3g} is allowed. It would give wrong answers, so it "
                "was not started."
            )
        worst = max(worst, error)
    return worst


def _steps(executor: Executor, probes: Sequence[Probe]) -> Iterator[tuple[str, list[_Span]]]:
    plan = executor.plan
    sizes = [pages_for(len(probe.token_ids), plan.page_size) for probe in probes]
    if sum(sizes) > executor.page_count:
        raise UsageError(
            f"The KV cache has {executor.page_count} pages, too few even for the probes. Free some memory."
        )
    numbers = reversed(range(sum(sizes)))  # backwards, so that a kernel that ignores the page table is caught
    pages = [list(itertools.islice(numbers, size)) for size in sizes]

    # First as a request runs: a prompt in two chunks, then token by token. Each reads what those before it wrote.
    cuts = []
    for probe in probes:
        length = len(probe.token_ids)
        prompt = max(length - _DECODED, 1)
        cuts.append(sorted({0, prompt // 2, *range(prompt, length + 1)}))
    for index, ranges in enumerate(itertools.zip_longest(*map(itertools.pairwise, cuts))):
        spans = [_Span(probe, *span, table) for probe, span, table in zip(probes, ranges, pages, strict=True) if span]
        yield "decode" if all(s.end - s.start == 1 for s in spans) and index else "prefill", spans

    # Then at each row count that has kernels of its own. These steps rewrite what the cache already holds.
    probe, table, length = probes[0], pages[0], len(probes[0].token_ids)
    for rows in plan.probe_rows:
        if rows <= plan.max_sequences:
            ends = (length - 7 * row % length for row in range(rows))
            yield f"a decode step of {rows} rows", [_Span(probe, end - 1, end, table) for end in ends]
        else:
            starts = [0] * (rows // length) + [length - rows % length] * bool(rows % length)
            yield f"a prefill step of {rows} rows", [_Span(probe, start, length, table) for start in starts]
