"""`--speculate auto`: how many tokens to draft, from the acceptance and the step times that it has seen.

It deals in counts and seconds, and never sees a token.
"""

import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_DEPTHS = (1, 2, 3, 5, 7)
_WORTHWHILE = 1.05  # times the plain speed. Less is within what stopping the overlap of steps costs
_TRIAL_SHARE = 0.01  # of the time, that it may lose on drafts that are not expected to pay
_CREDIT_STEPS = 4  # plain ones' time, that gains may save up. So one miss does not end a run of hits
_MEMORY = 0.97  # what is left of a grade's counts, after each further draft of that grade
_TIMINGS, _FEWEST_TIMINGS = 5, 3  # whose median is a kind of step's time
_FEWEST_TRIALS = 2  # of a kind of verifying step. One slow timing would rule it out, and so never be corrected
_DECISION_STEPS = 8  # that a decision stands for
_STALL = 2  # times its expected cost. A lone verifying step that takes longer was held up by the host
_RETIMED_AFTER = 1024  # verifying steps, since contexts grow
# A verifying step whose time is not known is taken to cost a plain one, and these shares of it more.
_GUESSED_COST, _GUESSED_ROW_COST = 0.1, 0.01


@dataclass
class _Acceptance:
    """Of one grade of draft. Each token is taken to be right with one chance, if those before it are."""

    right: float = 1.0
    tried: float = 2.0

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def expected(self, depth: int) -> float:
        return sum(self.chance**place for place in range(1, depth + 1))


@dataclass
class _Times:
    """Of the steps that hold about the same number of sequences."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMINGS))
    verifying: defaultdict[tuple[int, int], deque[float]] = field(  # by `_kind`
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_TIMINGS))
    )
    verified: int = 0

    def knows(self, sequences: int, depth: int, drafts: int) -> bool:
        return len(self.verifying.get(_kind(sequences, depth, drafts), ())) >= _FEWEST_TRIALS

    def cost(self, sequences: int, depth: int, drafts: int) -> float:
        """The expected time of a verifying step, as a multiple of a plain step's. It is a guess until it is known."""
        if self.knows(sequences, depth, drafts):
            timed = self.verifying[_kind(sequences, depth, drafts)]
            return statistics.median_low(timed) / statistics.median(self.plain)
        return 1 + _GUESSED_COST + _GUESSED_ROW_COST * depth * drafts


class Policy:
    """Drafts as deep as is expected to give the most tokens a second, or not at all.

    Only drafting shows whether drafts are right. So time that speculation has lost is a debt, which its gains pay off,
    as does a hundredth of all the time that passes. Whatever is not known to pay is tried only while there is no debt.
    """

    def __init__(self) -> None:
        self._acceptance = defaultdict[int, _Acceptance](_Acceptance)
        self._times = defaultdict[int, _Times](_Times)
        self._debt = 0.0  # seconds
        self._decisions: dict[object, int] = {}  # the device idles while a verifying step is planned, so they are kept
        self._steps = 0
        self._was_slow = False  # whether the last verifying step was

    @property
    def may_try(self) -> bool:
        return self._debt <= 0

    def has_hope(self, sequences: int, spare_rows: int) -> bool:
        """Whether it would draft if every sequence had the best grade. If not, none need be asked for its own."""
        best = max(self._acceptance, key=lambda grade: self._acceptance[grade].chance, default=0)
        return self.depth(sequences, {best: sequences}, max(spare_rows, sequences)) > 0

    def depth(self, sequences: int, grades: Mapping[int, int], spare_rows: int) -> int:
        """`grades` counts the sequences that have a draft of each. The step has room for `spare_rows` of drafts."""
        if len(self._times_of(sequences).plain) < _FEWEST_TIMINGS or not grades:
            return 0
        question = sequences, *grades.items(), spare_rows, self.may_try
        if question not in self._decisions:
            self._decisions[question] = self._best_depth(sequences, grades, spare_rows)
        return self._decisions[question]

    def _best_depth(self, sequences: int, grades: Mapping[int, int], spare_rows: int) -> int:
        times, drafts = self._times_of(sequences), sum(grades.values())
        best = (0.0 if self.may_try else _WORTHWHILE, 0)
        for depth in itertools.takewhile(lambda depth: depth * drafts <= spare_rows, _DEPTHS):
            if self.may_try or times.knows(sequences, depth, drafts):
                accepted = sum(count * self._acceptance[grade].expected(depth) for grade, count in grades.items())
                best = max(best, ((1 + accepted / sequences) / times.cost(sequences, depth, drafts), depth))
        return best[1]

    def note_plain(self, sequences: int, seconds: float) -> None:
        self._times_of(sequences).plain.append(seconds)
        self._debt -= _TRIAL_SHARE * seconds * (self._debt > 0)
        self._count_step()

    def note_verified(
        self, sequences: int, depth: int, drafts: Iterable[tuple[int, int, int]], seconds: float, is_typical: bool
    ) -> None:
        """Each draft is its grade, its tokens and those that were accepted. `seconds` includes the drafting."""
        times, gained, count = self._times_of(sequences), 0, 0
        for grade, drafted, accepted in drafts:
            seen = self._acceptance[grade]
            seen.right = _MEMORY * seen.right + accepted
            seen.tried = _MEMORY * seen.tried + min(accepted + 1, drafted)
            gained, count = gained + accepted, count + 1
        if times.plain:
            plain = statistics.median(times.plain)
            if is_typical and self._is_stall(seconds / plain / times.cost(sequences, depth, count)):
                return
            self._debt = max(self._debt + seconds - plain * (1 + gained / sequences), -_CREDIT_STEPS * plain)
        if is_typical:
            (timed := times.verifying[_kind(sequences, depth, count)]).append(seconds)
            if len(timed) == _FEWEST_TRIALS:  # in the place of a guess
                self._decisions.clear()
        times.verified += 1
        if times.verified == _RETIMED_AFTER:
            del self._times[_rounded(sequences)]
        self._count_step()

    def _is_stall(self, over_expected: float) -> bool:
        """Whether this verifying step is a lone slow one, as after a garbage collection, and so is to be ignored.

        Counted as debt, such a pause would stop drafting for a hundred times its length.
        """
        was_slow, self._was_slow = self._was_slow, over_expected > _STALL
        return self._was_slow and not was_slow

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps % _DECISION_STEPS == 0:
            self._decisions.clear()

    def _times_of(self, sequences: int) -> _Times:
        return self._times[_rounded(sequences)]


def _rounded(sequences: int) -> int:
    return sequences if sequences < 8 else sequences // 8 * 8


def _kind(sequences: int, depth: int, drafts: int) -> tuple[int, int]:
    """What a verifying step's time depends on: the proposer's steps, and roughly the rows."""
    return depth, (sequences + depth * drafts - 1).bit_length()
