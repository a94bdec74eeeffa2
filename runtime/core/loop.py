"""The engine loop: schedule, run, sample, and hand the tokens to their requests."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lmkiln.artifacts.plans import VERIFIED_TOKENS
from lmkiln.errors import CheckError, Error
from lmkiln.runtime.core.block_manager import BlockManager
from lmkiln.runtime.core.recurrent_scheduler import RecurrentScheduler
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.scheduler import ScheduledSeq, Scheduler
from lmkiln.runtime.core.speculation.speculator import Speculation, Speculator, verify
from lmkiln.runtime.core.windowed_scheduler import WindowedScheduler
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.multimodal.feature_cache import FeatureCache
from lmkiln.runtime.sampling.base import Sampler, upload
from lmkiln.runtime.sampling.logprobs import PendingScores
from lmkiln.runtime.sampling.pending import PendingTokens, Sampled


@dataclass
class _Step:
    """Results that the device may still be working on."""

    phase: str
    requests: list[Request]  # those that it gives a token
    tokens: PendingTokens | None = None
    prompt_scores: list[tuple[ScheduledSeq[Request], PendingScores]] = field(default_factory=list)
    arrived: torch.cuda.Event | None = None


class Loop:
    """The engine loop.

    With `overlap`, it launches a step before it reads the last, so the device never waits for Python. Sampled tokens
    then feed the next step on the device. A request that stops early wastes one row of one step. Only a step's sampling
    waits for that read, so penalties and grammars see every token, and cost no overlap.

    A step that verifies drafts overlaps no other, since the next depends on how much of them is accepted.
    """

    def __init__(
        self,
        executor: Executor,
        sampler: Sampler,
        overlap: bool,
        features: FeatureCache | None = None,
        max_prefill_tokens: int | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.on_token: Callable[[Request], None] = lambda request: None  # a step may give a request several
        self.drafted_tokens = self.accepted_tokens = 0
        self._speculator = speculator
        self.scheduler = _scheduler_for(executor, max_prefill_tokens)
        self.seconds = {"prefill": 0.0, "decode": 0.0}  # a step that holds any prompt counts as prefill
        if features:
            self.seconds["vision"] = 0.0
        self._executor = executor
        self._features = features
        self._sampler = sampler
        self._overlap = overlap
        self._unread: _Step | None = None
        self._clock = 0.0  # when the step that will be read next had the device to itself

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._unread)

    def add(self, *requests: Request) -> None:
        """Requests that are added together share one caller's part of the slots."""
        self.scheduler.add(*requests)

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            self.scheduler.remove(request)

    def step(self) -> list[Request]:
        """Runs one step, and returns the requests that have gained tokens or have failed."""
        try:
            return self._step()
        except BaseException:  # the scheduler has counted on this step, so its requests and pages are void
            for request in self.scheduler.sequences:
                self.cancel(request)
            self.scheduler.forget_prefixes()
            self._unread = None
            raise

    def _step(self) -> list[Request]:
        if self._unread is None:
            self._clock = time.perf_counter()
        speculation = self._speculator and self._speculator.consider(self.scheduler.steady())
        if speculation and self._unread:
            return self._read()
        scheduled = self.scheduler.schedule()
        if self._speculator and speculation:
            self._speculator.draft(speculation, scheduled, self.scheduler)
            if any(entry.draft for entry in scheduled):
                return self._verify(self._speculator, speculation, scheduled)
        logits = self._forward(scheduled) if scheduled else None
        advanced = self._read()
        if logits is not None:
            self._unread = self._sample(scheduled, logits)
        return advanced if self._overlap else self._read()

    def _forward(self, scheduled: list[ScheduledSeq[Request]]) -> Tensor:
        # A token that has not reached the host is the previous step's. Such requests are decoding, so come first.
        unseen = [entry.sequence for entry in scheduled if entry.end > len(entry.sequence.token_ids)]
        seqs = [_slice_of(entry) for entry in scheduled]
        if self._features and any(t.sequence.images and t.start < t.sequence.prompt_length for t in scheduled):
            rows = self._features.rows_for([(t.sequence.images, t.start, t.end) for t in scheduled])
            seqs = [replace(seq, images=images) for seq, images in zip(seqs, rows, strict=True)]
        return self._executor.forward(Batch(seqs, self._previous_tokens(unseen) if unseen else None))

    def _previous_tokens(self, requests: list[Request]) -> Tensor:
        previous = self._unread
        assert previous is not None
        assert previous.tokens is not None
        if requests == previous.requests:
            return previous.tokens.on_device
        row_of = {request: row for row, request in enumerate(previous.requests)}
        rows = upload([row_of[request] for request in requests], torch.int64, self._executor.device)
        return previous.tokens.on_device[rows]

    def _verify(
        self, speculator: Speculator, speculation: Speculation, scheduled: list[ScheduledSeq[Request]]
    ) -> list[Request]:
        try:
            counts = [0] * len(scheduled)
            counts = verify(scheduled, self._forward(scheduled), self._sampler, self._deliver, self._wait)
        finally:  # which also gives back what the drafts held
            for entry, count in zip(scheduled, counts, strict=True):
                if entry.draft:
                    self.scheduler.accept(entry, count)
        outcomes = {entry.sequence: (len(entry.draft), count) for entry, count in zip(scheduled, counts, strict=True)}
        for request, (drafted, accepted) in outcomes.items():
            request.drafted_tokens += drafted
            request.accepted_tokens += accepted
            self.drafted_tokens += drafted
            self.accepted_tokens += accepted
            if request.finish_reason is not None:
                self.scheduler.remove(request)
        speculator.note_verified(speculation, outcomes, self._lap("decode"))
        return list(outcomes)

    def _wait(self) -> None:
        if self._executor.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self._executor.confirm()

    def _sample(self, scheduled: list[ScheduledSeq[Request]], logits: Tensor) -> _Step:
        decoding = all(
            entry.start >= entry.sequence.prompt_length and entry.end - entry.start <= VERIFIED_TOKENS
            for entry in scheduled
        )
        step = _Step("decode" if decoding else "prefill", [entry.sequence for entry in scheduled if entry.samples])
        if not decoding and any(entry.scores for entry in scheduled):
            logits = self._score_prompts(step, scheduled, logits)
        if step.requests:
            step.tokens = PendingTokens(self._sampler, logits, [request.next_row() for request in step.requests])
        if logits.is_cuda:
            step.arrived = torch.cuda.current_stream().record_event()
        return step

    def _score_prompts(self, step: _Step, scheduled: list[ScheduledSeq[Request]], logits: Tensor) -> Tensor:
        """Records prompt logprobs, and returns the rows that are left to sample."""
        ends = list(itertools.accumulate(entry.outputs for entry in scheduled))
        for entry, end in zip(scheduled, ends, strict=True):
            if entry.scores and (following := entry.sequence.token_ids[entry.start + 1 : entry.end + 1]):
                rows = range(end - entry.outputs, end)[: len(following)]
                ids, alternatives = upload(following, torch.int64, logits.device), entry.sequence.sampling.logprobs or 0
                step.prompt_scores.append((entry, PendingScores(logits, rows, ids, [alternatives] * len(rows))))
        sampled = [end - 1 for entry, end in zip(scheduled, ends, strict=True) if entry.samples]
        return logits[upload(sampled, torch.int64, logits.device)]

    def _read(self) -> list[Request]:
        step, self._unread = self._unread, None
        if step is None:
            return []
        if step.arrived is not None:
            step.arrived.synchronize()
        self._executor.confirm()
        seconds = self._lap(step.phase)
        if self._speculator and step.phase == "decode":
            self._speculator.note_plain(len(step.requests), seconds)

        for entry, pending in step.prompt_scores:  # a preempted prompt is scored again from its start
            entry.sequence.prompt_scores[entry.start :] = pending.read()
        advanced = []
        for request, sampled in zip(step.requests, step.tokens.read() if step.tokens else (), strict=True):
            if request.finish_reason is None:
                self._deliver(request, sampled)
                advanced.append(request)
                if request.finish_reason is not None:
                    self.scheduler.remove(request)
        return advanced

    def _lap(self, phase: str) -> float:
        """Charges the step that has just ended to its phase, and returns its seconds."""
        began, self._clock = self._clock, time.perf_counter()
        if encoding := self._features.take_seconds() if self._features else 0.0:
            self.seconds["vision"] += encoding
        self.seconds[phase] += (seconds := max(self._clock - began - encoding, 0.0))
        return seconds

    def _deliver(self, request: Request, sampled: Sampled) -> None:
        try:
            if not math.isfinite(sampled.peak):
                key = self._executor.key
                raise CheckError(f"The plan {key} gave NaN or infinite logits. {key.dtype} may overflow on this input.")
            if sampled.score is not None:
                request.scores.append(sampled.score)
            request.accept(sampled.token)
        except Error as error:  # it is this request's alone
            request.finish_reason, request.error = "error", error
        else:
            self.on_token(request)


def _scheduler_for(executor: Executor, max_prefill_tokens: int | None) -> Scheduler[Request]:
    plan, pages = executor.plan, BlockManager(executor.page_count)
    sizes = (plan.page_size, plan.max_tokens, executor.max_sequences, max_prefill_tokens)
    assert not (executor.state_count and executor.window_count), "no family has both"
    if executor.state_count:
        return RecurrentScheduler(BlockManager(executor.state_count), pages, *sizes)
    if executor.window_count:
        return WindowedScheduler(plan.window, BlockManager(executor.window_count), pages, *sizes)
    return Scheduler(pages, *sizes)


def _slice_of(entry: ScheduledSeq[Request]) -> SeqSlice:
    request = entry.sequence
    token_ids = request.token_ids[entry.start : entry.end] or [0]  # or a place for the token that is on the device
    held = request.slot, entry.known_pages, entry.state_slots, entry.window_pages, request.adapter, request.grids
    return SeqSlice([*token_ids, *entry.draft], entry.start, request.pages, entry.outputs, (), *held)
