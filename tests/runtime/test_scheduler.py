"""The scheduler, the allocator and the loop, over a toy model that reads its whole history from its pages."""

import collections
import itertools
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.artifacts.plans import window_span
from lmkiln.runtime.core.block_manager import BlockManager
from lmkiln.runtime.core.loop import Loop
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.core.scheduler import MAX_OVERTAKES, Scheduler, SequenceState
from lmkiln.runtime.core.speculation.proposer import Proposer
from lmkiln.runtime.core.speculation.speculator import Speculator
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.sampling.torch_sampler import TorchSampler

PAGE, VOCABULARY, END = 4, 11, 3
SAMPLER = TorchSampler(VOCABULARY)


def next_token(history):
    return hash(tuple(history)) % VOCABULARY


class ToyExecutor:
    device = torch.device("cpu")

    def __init__(self, page_count, max_tokens, max_sequences, state_count=0, window=0, window_count=0):
        self.window_count, self.window_cache = window_count, {}  # each place has the history that made it
        self.state_count, self.states = state_count, {}  # a state is the whole history that made it
        self.plan = types.SimpleNamespace(page_size=PAGE, max_tokens=max_tokens, window=window)
        self.page_count, self.max_sequences, self.cache, self.batches = page_count, max_sequences, {}, []
        self.page_table = [[] for _ in range(max_sequences)]

    def confirm(self):
        pass

    def forward(self, batch):
        seqs, prev_token_ids = batch.seqs, batch.prev_token_ids
        assert len(seqs) <= self.max_sequences
        assert sum(len(seq.token_ids) for seq in seqs) <= self.plan.max_tokens
        self.batches.append([len(seq.token_ids) for seq in seqs])
        assert prev_token_ids is None or set(self.batches[-1][: len(prev_token_ids)]) == {1}
        assert len({seq.slot for seq in seqs}) == len(seqs)
        for seq in seqs:
            row = self.page_table[seq.slot]
            assert seq.known_pages in (0, len(row))
            row[seq.known_pages :] = seq.pages[seq.known_pages :]
            assert row == seq.pages
        unseen, tokens = [] if prev_token_ids is None else prev_token_ids.tolist(), []
        for index, seq in enumerate(seqs):
            places = places_of(seq)
            self.cache |= zip(places[seq.start :], unseen[index : index + 1] or seq.token_ids, strict=True)
            written = set(places[seq.start :])
            assert not any(place in written for other in seqs if other is not seq for place in places_of(other))
            history = [self.cache[place] for place in places]
            if self.state_count:
                source, target = seq.state_slots
                assert not seq.start or self.states[source] == history[: seq.start]
                assert not any(target in other.state_slots for other in seqs if other is not seq)
                assert target in range(self.state_count)
                self.states[target] = history
            if self.window_count:
                self.attend_within_the_window(seq, history, [other for other in seqs if other is not seq])
            tokens += [next_token(history[: len(history) - back]) for back in reversed(range(seq.outputs))]
        return torch.eye(VOCABULARY)[tokens]

    def attend_within_the_window(self, seq, history, others):
        for at in range(max(seq.start - self.plan.window + 1, 0), seq.end):
            place = (page := seq.window_pages[at // PAGE]), at % PAGE
            if at >= seq.start:
                assert page in range(self.window_count)
                assert not any(page in other.window_pages.values() for other in others)
                self.window_cache[place] = history[: at + 1]
            assert self.window_cache[place] == history[: at + 1]


def places_of(seq):
    return [(seq.pages[at // PAGE], at % PAGE) for at in range(seq.start + len(seq.token_ids))]


class ToyProposer(Proposer):
    """Its drafts go wrong at every token that is a multiple of `wrong_at`."""

    depth = 3

    def __init__(self, wrong_at):
        self.wrong_at = wrong_at

    def propose(self, requests, counts):
        drafts = []
        for request, count in zip(requests, counts, strict=True):
            tokens = list(request.token_ids)
            for _ in range(count):
                tokens.append((token := next_token(tokens)) + (token % self.wrong_at == 0))
            drafts.append(tokens[len(request.token_ids) :])
        return drafts


def alone(prompt, max_tokens):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens and END not in tokens[len(prompt) :]:
        tokens.append(next_token(tokens))
    return tokens


def request_for(prompt, max_tokens, caching=True, images=(), **settings):
    sampling, page_size = SamplingParams(max_tokens=max_tokens, **settings), PAGE if caching else None
    return Request(prompt, sampling, context=32, end_ids=[END], text=None, images=images, page_size=page_size)


def run(loop, *requests):
    for request in requests:
        loop.add(request)
    while loop.busy:
        loop.step()


# Prompts begin alike, and some go on as another's answer does, so that there is much to share.
stems = st.builds(lambda first, length: alone([first] * 5, 9)[:length], st.integers(0, 1), st.integers(1, 14))
prompts = st.builds(list.__add__, stems, st.lists(st.integers(0, VOCABULARY - 1), max_size=4))
arrivals = st.tuples(
    prompts, st.integers(1, 14), st.sampled_from([0, 1, 4, 10]), st.none() | st.integers(0, 30), st.booleans()
)
machines = st.tuples(st.integers(8, 16), st.integers(0, 12), st.integers(1, 6), st.none() | st.integers(1, 8))


@pytest.mark.parametrize("beside", [None, "states", "windows"])
@settings(max_examples=300)
@given(
    st.lists(arrivals, max_size=10),
    machines,
    st.integers(1, 6),
    st.integers(1, 13),
    st.integers(0, 6),
    *[st.booleans()] * 3,
)
def test_every_request_ends_as_it_would_alone_and_no_page_or_state_is_lost_or_shared_wrongly(
    beside, work, machine, spare, window, wrong_at, overlap, caching, together
):
    pages, slack, sequences, prefill_tokens = machine
    states = (sequences + spare) * (beside == "states")
    windows = (window_span(prefill_tokens or sequences + slack, window, PAGE) + spare - 1) * (beside == "windows")
    executor = ToyExecutor(pages, sequences + slack, sequences, states, window, windows)
    speculator = Speculator(ToyProposer(wrong_at), None, sequences + slack) if wrong_at else None
    loop = Loop(executor, SAMPLER, overlap, None, prefill_tokens, speculator)
    requests = [request_for(prompt, most, caching, echo=scored, logprobs=1) for prompt, most, _, _, scored in work]
    for time in range(2000):
        arriving = [request for request, (_, _, arrival, _, _) in zip(requests, work, strict=True) if time == arrival]
        for caller in [arriving] if together else zip(arriving):
            loop.add(*caller)
        for request, (_, _, arrival, patience, _) in zip(requests, work, strict=True):
            if patience is not None and time == arrival + patience:
                loop.cancel(request)
        loop.step()
        prefixes = collections.defaultdict(list)
        for request in requests:
            for index, page in enumerate(request.pages):
                prefixes[page].append((index, *request.token_ids[: (index + 1) * PAGE]))
        assert len(prefixes) == pages - loop.scheduler.pages.free
        assert set(prefixes) <= set(range(pages))
        assert all(len(held) == 1 or (caching and len(set(held)) == 1) for held in prefixes.values())
        if all(request.finish_reason for request in requests):
            break

    assert sorted(loop.scheduler.pages.take(pages)) == list(range(pages))
    assert not beside or sorted(getattr(loop.scheduler, beside).take(states + windows)) == list(range(states + windows))
    for request, (prompt, max_tokens, _, _, scored) in zip(requests, work, strict=True):
        expected = alone(prompt, max_tokens)
        if request.finish_reason == "cancelled":
            assert request.token_ids == expected[: len(request.token_ids)]
            continue
        assert (request.token_ids, request.finish_reason) == (expected, "stop" if expected[-1] == END else "length")
        positions = range(1 if scored else len(prompt), len(expected))
        scores = [(score.token_id, *score.top_logprobs) for score in request.prompt_scores + request.scores]
        assert scores == [(expected[at], next_token(expected[:at])) for at in positions]


@pytest.mark.parametrize(("states", "batches"), [(0, [[10], [2, 2]]), (6, [[8], [2, 2, 2]])])
def test_prompts_that_arrive_together_compute_their_shared_pages_once(states, batches):
    executor, requests = ToyExecutor(16, 32, 4, states), [request_for([1] * 10, 1) for _ in range(3)]
    run(Loop(executor, SAMPLER, overlap=True), *requests)
    assert (executor.batches, [request.reused for request in requests]) == (batches, [0, 8, 8])


@pytest.mark.parametrize("overlap", [False, True])
def test_snapshots_are_left_after_a_prompt_after_its_answer_and_where_prompts_part(overlap):
    loop = Loop(ToyExecutor(64, 32, 1, state_count=4), SAMPLER, overlap)

    def reused(prompt):
        run(loop, request := request_for(prompt, 1))
        return request.reused

    run(loop, first := request_for([1] * 10, 20, ignore_eos=True))  # it decodes more pages than there are slots
    assert (reused([*first.token_ids, 2]), reused([1] * 10 + [2])) == (28, 8)
    assert [reused([1] * 5 + [other] * 2) for other in (2, 4)] == [0, 4]


def test_a_snapshot_that_a_step_reads_is_not_given_to_another_sequence_to_write():
    """Both reach a page's end in the same step, with one slot to spare."""
    requests = [request_for([first] * 3, 4, ignore_eos=True) for first in (1, 2)]
    run(Loop(ToyExecutor(16, 32, 2, state_count=3), SAMPLER, overlap=False), *requests)
    assert all(request.token_ids[-1] == next_token(request.token_ids[:-1]) for request in requests)


def test_a_prefix_is_reused_as_far_as_the_window_at_its_end_is_still_cached():
    loop = Loop(ToyExecutor(64, 4, 1, window=6, window_count=5), SAMPLER, overlap=True)

    def reused(prompt):
        run(loop, request := request_for(prompt, 1))
        return request.reused

    run(loop, first := request_for([1] * 10, 20, ignore_eos=True))  # 8 pages long
    assert (reused([*first.token_ids, 2]), reused([1] * 10), reused([1] * 10)) == (28, 0, 8)


def test_the_same_ids_around_another_image_share_only_the_pages_before_it():
    loop = Loop(ToyExecutor(16, 32, 4), SAMPLER, overlap=False)
    images = [types.SimpleNamespace(start=6, end=8, columns=0, digest=digest) for digest in (b"a", b"b", b"a")]
    requests = [request_for([1] * 13, 1, images=[image]) for image in images]
    run(loop, *requests)
    assert [request.reused for request in requests] == [0, 4, 12]


@pytest.mark.parametrize("beside", [{}, {"state_count": 6}, {"window": 6, "window_count": 12}])
def test_what_a_failed_step_was_to_write_is_never_reused(monkeypatch, beside):
    loop, again = Loop(ToyExecutor(16, 32, 4, **beside), SAMPLER, overlap=True), request_for([1] * 10, 4)
    with monkeypatch.context() as patch:
        patch.setattr(ToyExecutor, "forward", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(loop, request_for([1] * 10, 4))
    run(loop, again)
    assert (again.reused, again.token_ids) == (0, alone([1] * 10, 4))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_penalty_counts_the_token_of_the_step_before(overlap):
    request = request_for([1], 10, frequency_penalty=2, ignore_eos=True)
    run(Loop(ToyExecutor(16, 32, 4), SAMPLER, overlap), request)
    assert len(set(request.token_ids[1:])) == 10


def test_an_end_token_on_the_last_allowed_step_is_a_stop():
    request = request_for([1], 3, logit_bias={END: 100}, min_new_tokens=2)
    run(Loop(ToyExecutor(16, 32, 4), SAMPLER, overlap=True), request)
    assert (request.token_ids.index(END), request.finish_reason) == (3, "stop")


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    executor = ToyExecutor(16, max_tokens=8, max_sequences=4)
    loop = Loop(executor, SAMPLER, overlap=False)
    for length in (2, 18):
        loop.add(Request([1] * length, SamplingParams(max_tokens=9), context=32, end_ids=[], text=None))
    for _ in range(4):
        loop.step()
    assert executor.batches == [[2, 6], [1, 7], [1, 5], [1, 1]]


def sequence_of(prompt, answer):
    return SequenceState(length=prompt, max_length=prompt + answer)


def step(scheduler):
    """The tokens that each sequence ran. Those that have reached their length leave."""
    ran = {entry.sequence: entry.end - entry.start for entry in scheduler.schedule()}
    for sequence in ran:
        if sequence.length == sequence.max_length:
            scheduler.remove(sequence)
    return ran


shapes = st.tuples(st.integers(1, 4) | st.integers(1, 48), st.integers(1, 12))  # a prompt and its answer
callers = st.tuples(shapes, st.sampled_from([1, 1, 2, 7]))  # with its n


@settings(max_examples=150)
@given(
    early=st.lists(callers, max_size=4),
    stream=st.lists(callers, min_size=1, max_size=3),
    head_start=st.integers(0, 3),
    pages=st.integers(15, 40),
    slots=st.integers(1, 6),
    budget=st.integers(1, 16),
)
def test_no_request_starves_whatever_keeps_arriving(early, stream, head_start, pages, slots, budget):
    """The oldest caller runs in every step, once it is in, and only so many later ones get in while it waits.

    So, however long the stream, its next sequence ends within its own steps at half the budget, and the steps that
    the sequences in its way have left: those that were running, and those that overtake it.
    """
    scheduler, arrivals = Scheduler(BlockManager(pages), PAGE, slots + budget, slots, budget), itertools.cycle(stream)

    def add(shape, n):
        scheduler.add(*(sequences := [sequence_of(*shape) for _ in range(n)]))
        return sequences

    def steps_for(shape):
        return -(-sum(shape) // ((budget + 1) // 2)) + shape[1]

    for _ in range(head_start):
        add(*next(arrivals))
        step(scheduler)
    for caller in early:
        add(*caller)
    longest = max(steps_for(shape) for shape, _ in early + stream)
    for oldest in sorted(scheduler.sequences, key=lambda sequence: sequence.arrival):
        waited, passed, running = 0, 0, set(scheduler.running)
        while oldest.length < oldest.max_length:
            if len(scheduler.waiting) < 8:
                add(*next(arrivals))
            was_in, left, ran = oldest.slot is not None, oldest.length - oldest.cached, step(scheduler)
            assert sum(tokens for tokens in ran.values() if tokens > 1) <= budget
            if was_in or oldest in ran:
                assert ran[oldest] >= min(left, (budget + 1) // 2)
            else:
                waited, passed, running = waited + 1, passed + len(ran.keys() - running), set(scheduler.running)
                assert passed <= MAX_OVERTAKES
                assert waited <= (slots + MAX_OVERTAKES) * longest


@given(st.lists(st.integers(9, 400), min_size=1, max_size=4), st.integers(1, 4), st.integers(0, 3), st.integers(1, 4))
def test_a_short_prompt_runs_in_the_next_step_beside_long_ones(long_prompts, short_prompt, delay, n):
    scheduler = Scheduler(BlockManager(2000), PAGE, 64, 32, max_prefill_tokens=8)
    for prompt in long_prompts:
        scheduler.add(*(sequence_of(prompt + 8 * delay, 4) for _ in range(n)))
    for _ in range(delay):
        step(scheduler)
    scheduler.add(short := sequence_of(short_prompt, 1))
    assert step(scheduler)[short] == short_prompt


@pytest.mark.parametrize(("pages", "slots"), [(1000, 8), (16, 64)], ids=["slots", "pages"])
def test_one_callers_choices_fill_what_is_free_and_make_way_for_others(pages, slots):
    scheduler, choices = Scheduler(BlockManager(pages), PAGE, 64, slots), [sequence_of(5, 20) for _ in range(128)]
    scheduler.add(*choices)
    assert list(step(scheduler)) == choices[:8]
    scheduler.add(*(others := [sequence_of(5, 20) for _ in range(128)]))
    assert set(step(scheduler)) >= {*choices[:4], others[0]}
    scheduler.add(single := sequence_of(5, 1))
    assert single in step(scheduler)


def test_two_callers_end_up_with_half_the_slots_each():
    scheduler = Scheduler(BlockManager(1000), PAGE, 64, 8)
    first, second = ([sequence_of(5, 20) for _ in range(128)] for _ in range(2))
    for caller in (first, second):
        scheduler.add(*caller)
        step(scheduler)
    assert (set(step(scheduler)), scheduler.preemptions) == ({*first[:4], *second[:4]}, 4)


def test_short_requests_pass_one_that_waits_for_pages_but_not_for_ever():
    scheduler, passed = Scheduler(BlockManager(32), PAGE, 64, 8), []
    scheduler.add(sequence_of(40, 80))
    scheduler.add(sequence_of(100, 1))
    for _ in range(MAX_OVERTAKES + 4):
        scheduler.add(short := sequence_of(2, 1))
        passed.append(short in step(scheduler))
    assert passed == [True] * (MAX_OVERTAKES + 1) + [False] * 3  # the first came before it was first in line


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    loop, turn = Loop(ToyExecutor(32, 4, 4), SAMPLER, overlap=False), request_for([1] * 26, 1)
    run(loop, request_for([1] * 25, 1))
    for request in (request_for([2] * 20, 1), request_for([4] * 10, 1), turn):
        loop.add(request)
    assert loop.step() == [turn]
