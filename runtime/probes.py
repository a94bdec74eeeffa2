"""Replays an artifact's probes on the real device, and refuses a plan that does not give their logits."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

import torch

from lmkiln.artifacts.plans import NO_ADAPTER, VERIFIED_TOKENS, Plan, pages_for
from lmkiln.artifacts.probes import Deviation, Probe, row_errors, sketch
from lmkiln.errors import CheckError, UsageError
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.sampling.base import Row, Sampler
from lmkiln.runtime.sampling.params import SamplingParams

_DECODED = 4  # tokens at each probe's end
_CHECKED = 16  # tokens at the end of a prefill chunk; they attend to all the others
_NOISE = 0.7  # an int4 cache can put the worst row's limit past 1, which a row of zeros would pass


class _Span(NamedTuple):
    """Tokens [start, end) of a probe, in one step."""

    probe: Probe
    start: int
    end: int
    pages: Sequence[int]
    state_slots: tuple[int, ...] = ()
    adapter: int = NO_ADAPTER

    @property
    def outputs(self) -> int:
        return min(self.end - self.start, _CHECKED)

    def as_slice(self) -> SeqSlice:
        """It has the same pages in any windowed pools, in another order, so that a mix-up of the tables is caught."""
        token_ids, window = self.probe.token_ids[self.start : self.end], dict(enumerate(reversed(self.pages)))
        return SeqSlice(
            token_ids,
            self.start,
            self.pages,
            self.outputs,
            state_slots=self.state_slots,
            window_pages=window,
            adapter=self.adapter,
        )


def replay_probes(executor: Executor, probes: Sequence[Probe], tolerance: Deviation) -> Deviation:
    return _replay(executor, _steps(executor, probes), tolerance)


def replay_adapter_probes(executor: Executor, plain: Probe, adapted: Probe, slot: int, tolerance: Deviation) -> None:
    """Replays a probe under the adapter in that slot, beside one under none."""
    own = executor.plan.adapter_tolerance or tolerance
    steps = (
        [span._replace(adapter=slot) if span.probe is adapted else span for span in spans]
        for spans in _steps(executor, [adapted, plain])
    )
    _replay(
        executor,
        steps,
        Deviation(max(own.worst, tolerance.worst), max(own.median, tolerance.median)),
        " with an adapter",
    )


def _replay(executor: Executor, steps: Iterable[list[_Span]], tolerance: Deviation, manner: str = "") -> Deviation:
    place = executor.session.place

    def require(error: float, limit: float, what: str) -> None:
        if error > limit:
            raise CheckError(
                f"The plan {executor.key} failed its probes on {place} in {what}{manner}: its logits are off by "
                f"{error:.3g} of their size, where {limit:.3g} is allowed. It would give wrong answers, so it was not "
                "started."
            )

    # By phase, probe and position. Many steps repeat a few rows, and one flipped near-tie there must not be the median.
    errors = defaultdict[str, defaultdict[tuple[int, int], list[float]]](lambda: defaultdict(list))
    for spans in steps:
        seqs = [span.as_slice() for span in spans]
        expected = torch.cat([span.probe.expected[span.end - span.outputs : span.end] for span in spans])
        rows = sum(span.end - span.start for span in spans)
        phase = "decode" if rows == len(spans) else "prefill"
        found = row_errors(sketch(executor.forward(Batch(seqs))), expected)
        executor.confirm()
        step = f"a {phase} step of {rows} rows"
        require(float(found.max()), tolerance.worst, step)
        require(float(found.median()), _NOISE, step)
        checked = ((id(span.probe), at) for span in spans for at in range(span.end - span.outputs, span.end))
        for row, error in zip(checked, found.tolist(), strict=True):
            errors[phase][row].append(error)
    for phase, by_row in errors.items():
        require(median_low(map(median_low, by_row.values())), tolerance.median, f"{phase}, in the median")
    return Deviation.of(torch.tensor([x for by_row in errors.values() for seen in by_row.values() for x in seen]))


def probe_sampler(sampler: Sampler, executor: Executor) -> None:
    """Has it choose among three tokens that span the vocabulary, in ways whose results are known."""
    first, middle, last = candidates = [0, sampler.vocabulary // 2, sampler.vocabulary - 1]
    logits = torch.full((3, executor.artifact.manifest.dimensions.vocabulary), -torch.inf)
    logits[:, candidates] = torch.tensor([0.3, 0.5, 0.2]).log()
    rows = [
        Row(SamplingParams(), 0.0),
        Row(SamplingParams(temperature=1), 0.9),
        Row(SamplingParams(temperature=1, top_k=2, top_p=0.9), 0.35),  # uncut, it would pass the first's 0.3
    ]
    chosen = sampler.choose(logits.to(executor.device, executor.session.dtype), rows).on_device.tolist()
    if chosen != (expected := [middle, last, first]):
        raise CheckError(
            f"The plan {executor.key} failed its probes on {executor.session.place} in sampling: it chose the tokens "
            f"{chosen}, not {expected}. It would give wrong answers, so it was not started."
        )


def _steps(executor: Executor, probes: Sequence[Probe]) -> Iterator[list[_Span]]:
    plan = executor.plan
    sizes = [pages_for(len(probe.token_ids), plan.page_size) for probe in probes]
    if sum(sizes) > (count := min(executor.page_count, executor.window_count or executor.page_count)):
        raise UsageError(f"The KV cache has {count} pages, too few even for the probes. Free some memory.")
    numbers = reversed(range(sum(sizes)))  # backwards, so that a kernel that ignores the page table is caught
    pages = [list(itertools.islice(numbers, size)) for size in sizes]

    # First as a request runs: a prompt in two chunks, then token by token. Each reads what those before it wrote.
    cuts = []
    for probe in probes:
        length, prompt = len(probe.token_ids), _prompt_length(probe)
        cuts.append(sorted({0, prompt // 2, *range(prompt, length + 1)}))
    for ranges in itertools.zip_longest(*map(itertools.pairwise, cuts)):
        yield [
            _Span(probe, span[0], span[1], table, _state_slots(index, probe, span[0]) if plan.states else ())
            for index, (probe, span, table) in enumerate(zip(probes, ranges, pages, strict=True))
            if span
        ]
    if plan.states:
        yield from _recurrent_steps(plan, probes[0], pages[0])
        return
    # Then as drafts are verified: the last few tokens of one probe, beside the last one of another.
    counts = itertools.cycle([VERIFIED_TOKENS, 1])
    yield [
        _Span(probe, max(len(probe.token_ids) - count, 0), len(probe.token_ids), table)
        for probe, table, count in zip(probes, pages, counts, strict=False)
    ]

    # Then at each row count that has kernels of its own. These steps rewrite what the cache already holds.
    probe, table, length = probes[0], pages[0], len(probes[0].token_ids)
    for rows in plan.probe_rows:
        if rows <= plan.max_sequences:
            ends = (length - (rows + 3 * row) % length for row in range(rows))
            yield [_Span(probe, end - 1, end, table) for end in ends]
        else:
            starts = [0] * (rows // length) + [length - rows % length] * bool(rows % length)
            yield [_Span(probe, start, length, table) for start in starts]


def _prompt_length(probe: Probe) -> int:
    return max(len(probe.token_ids) - _DECODED, 1)


def _state_slots(index: int, probe: Probe, start: int) -> tuple[int, int]:
    """Probe i prefills in slot 2i. It leaves that as a snapshot, and decodes in the next."""
    prompt = _prompt_length(probe)
    return 2 * index + (start > prompt), 2 * index + (start >= prompt)


def _recurrent_steps(plan: Plan, probe: Probe, table: Sequence[int]) -> Iterator[list[_Span]]:
    """The other row counts, for a plan whose state lets a step begin only at a snapshot or at the first token."""
    prompt, length = _prompt_length(probe), len(probe.token_ids)
    rolled_back = _Span(probe, prompt, prompt + 1, table, _state_slots(0, probe, prompt))
    used = rolled_back.state_slots[1:] * 2  # what is left there must not reach a new sequence
    for rows in plan.probe_rows:
        if rows <= plan.max_sequences:
            yield [rolled_back] * rows
        else:
            yield [_Span(probe, 0, min(rows - done, length), table, used) for done in range(0, rows, length)]
    yield [rolled_back._replace(end=length)]  # as a draft is verified
    for end in (1, min(_CHECKED, length)):
        yield [_Span(probe, 0, end, table, used)]
