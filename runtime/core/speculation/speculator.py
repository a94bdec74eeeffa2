"""Decides which steps speculate, and has their drafts made and verified."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lmkiln.artifacts.plans import VERIFIED_TOKENS
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.scheduler import ScheduledSeq, Scheduler
from lmkiln.runtime.core.speculation.policy import Policy
from lmkiln.runtime.core.speculation.proposer import Proposer
from lmkiln.runtime.sampling.base import Sampler, upload
from lmkiln.runtime.sampling.pending import PendingTokens, Sampled


@dataclass
class Speculation:
    """What one step is to draft."""

    depth: int
    grades: dict[Request, int]  # of those that get a draft
    catches_up: bool = False  # whether the proposer will first read some prompt


class Speculator:
    """With no policy, it drafts at every step that it can, to the proposer's own depth."""

    def __init__(self, proposer: Proposer, policy: Policy | None, max_rows: int) -> None:
        self._proposer, self._policy, self._max_rows = proposer, policy, max_rows

    def consider(self, decoding: Sequence[Request]) -> Speculation | None:
        proposer, policy, spare_rows = self._proposer, self._policy, self._max_rows - len(decoding)
        if spare_rows < 1 or (policy and len(decoding) > 1 and not policy.has_hope(len(decoding), spare_rows)):
            return None
        may_catch_up, grades = policy is None or policy.may_try, {}
        for request in decoding[: min(proposer.most_requests or spare_rows, spare_rows)]:
            if (may_catch_up or not proposer.is_behind(request)) and (
                grade := proposer.confidence(request)
            ) is not None:
                grades[request] = grade
        if not grades:
            return None
        depth = policy.depth(len(decoding), Counter(grades.values()), spare_rows) if policy else proposer.depth
        return Speculation(min(depth, spare_rows // len(grades)), grades) if depth else None

    def draft(
        self, plan: Speculation, scheduled: Sequence[ScheduledSeq[Request]], scheduler: Scheduler[Request]
    ) -> None:
        """Adds drafts to a step's entries. One that holds a prompt after all gets none."""
        if any(not entry.samples or entry.scores or entry.end - entry.start > VERIFIED_TOKENS for entry in scheduled):
            return
        counts, spare_rows = {}, self._max_rows - sum(entry.end - entry.start for entry in scheduled)
        for index, entry in enumerate(scheduled):
            wanted = min(plan.depth, VERIFIED_TOKENS - (entry.end - entry.start), spare_rows)
            if entry.sequence in plan.grades and (room := scheduler.make_room_for_draft(entry, wanted)) > 0:
                counts[index], spare_rows = room, spare_rows - room
        if requests := [scheduled[index].sequence for index in counts]:
            plan.catches_up = any(map(self._proposer.is_behind, requests))
            for index, tokens in zip(counts, self._proposer.propose(requests, [*counts.values()]), strict=True):
                if tokens:
                    scheduler.add_draft(scheduled[index], tokens)

    def note_plain(self, sequences: int, seconds: float) -> None:
        if self._policy:
            self._policy.note_plain(sequences, seconds)

    def note_verified(self, plan: Speculation, accepted: dict[Request, tuple[int, int]], seconds: float) -> None:
        """`accepted` has, for every request of the step, how many tokens were drafted and how many of those kept."""
        if self._policy:
            drafts = [(plan.grades[request], *counts) for request, counts in accepted.items() if counts[0]]
            self._policy.note_verified(len(accepted), plan.depth, drafts, seconds, is_typical=not plan.catches_up)


def verify(
    scheduled: Sequence[ScheduledSeq[Request]],
    logits: Tensor,
    sampler: Sampler,
    deliver: Callable[[Request, Sampled], None],
    wait: Callable[[], None],
) -> list[int]:
    """Delivers each request's tokens up to the first that its draft lacks. Returns how many of each were accepted.

    Most requests have all their rows sampled at once. Under penalties or a grammar a row depends on the tokens before
    it, so it is sampled only once those are accepted. Their state then never has to be rolled back.
    """
    firsts = [0, *itertools.accumulate(entry.outputs for entry in scheduled)]
    accepted, open_entries = [0] * len(scheduled), list(range(len(scheduled)))
    while open_entries:
        rows: list[tuple[int, int]] = []  # an entry, and how far beyond its next token
        for index in open_entries:
            entry = scheduled[index]
            rows += ((index, ahead) for ahead in range(entry.outputs if entry.sequence.samples_ahead else 1))
        places = [firsts[index] + accepted[index] + ahead for index, ahead in rows]
        taken = logits if len(places) == len(logits) else logits[upload(places, torch.int64, logits.device)]
        pending = PendingTokens(sampler, taken, [scheduled[index].sequence.next_row(ahead) for index, ahead in rows])
        wait()
        settled = set()
        for (index, _), sampled in zip(rows, pending.read(), strict=True):
            if index not in settled:
                request, rest = scheduled[index].sequence, scheduled[index].draft[accepted[index] :]
                agrees = bool(rest) and rest[0] == sampled.token
                accepted[index] += agrees
                deliver(request, sampled)
                if not agrees or request.finish_reason is not None:
                    settled.add(index)
        open_entries = [index for index in open_entries if index not in settled]
    return accepted
