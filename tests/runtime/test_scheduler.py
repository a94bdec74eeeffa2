"""The scheduler, the allocator and the loop, over a toy model that reads its whole history from its pages."""

import collections
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.runtime.core.loop import Loop
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.sampling.params import SamplingParams

PAGE, VOCABULARY, END = 4, 11, 3


def next_token(history):
    return hash(tuple(history)) % VOCABULARY


class ToyExecutor:
    device = torch.device("cpu")

    def __init__(self, page_count, max_tokens, max_sequences):
        self.plan = types.SimpleNamespace(page_size=PAGE, max_tokens=max_tokens)
        self.page_count, self.max_sequences, self.slots, self.batches = page_count, max_sequences, {}, []

    def confirm(self):
        pass

    def forward(self, batch):
        seqs, prev_token_ids = batch.seqs, batch.prev_token_ids
        assert len(seqs) <= self.max_sequences
        assert sum(len(seq.token_ids) for seq in seqs) <= self.plan.max_tokens
        self.batches.append([len(seq.token_ids) for seq in seqs])
        unseen, tokens = [] if prev_token_ids is None else prev_token_ids.tolist(), []
        for index, seq in enumerate(seqs):
            places = places_of(seq)
            self.slots |= zip(places[seq.start :], unseen[index : index + 1] or seq.token_ids, strict=True)
            written = set(places[seq.start :])
            assert not any(place in written for other in seqs if other is not seq for place in places_of(other))
            history = [self.slots[place] for place in places]
            tokens += [next_token(history[: len(history) - back]) for back in reversed(range(seq.outputs))]
        return torch.eye(VOCABULARY)[tokens]


def places_of(seq):
    return [(seq.pages[at // PAGE], at % PAGE) for at in range(seq.start + len(seq.token_ids))]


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
arrivals = st.tuples(prompts, st.integers(1, 14), st.integers(0, 10), st.none() | st.integers(0, 30), st.booleans())
machines = st.tuples(st.integers(8, 16), st.integers(0, 12), st.integers(1, 6))


@settings(max_examples=300)
@given(st.lists(arrivals, max_size=10), machines, st.booleans(), st.booleans())
def test_every_request_ends_as_it_would_alone_and_no_page_is_lost_or_shared_wrongly(work, machine, overlap, caching):
    pages, slack, sequences = machine
    loop = Loop(ToyExecutor(pages, sequences + slack, sequences), VOCABULARY, overlap)
    requests = [request_for(prompt, most, caching, echo=scored, logprobs=1) for prompt, most, _, _, scored in work]
    for time in range(2000):
        for request, (_, _, arrival, patience, _) in zip(requests, work, strict=True):
            if time == arrival:
                loop.add(request)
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
    for request, (prompt, max_tokens, _, _, scored) in zip(requests, work, strict=True):
        expected = alone(prompt, max_tokens)
        if request.finish_reason == "cancelled":
            assert request.token_ids == expected[: len(request.token_ids)]
            continue
        assert (request.token_ids, request.finish_reason) == (expected, "stop" if expected[-1] == END else "length")
        positions = range(1 if scored else len(prompt), len(expected))
        scores = [(score.token_id, *score.top_logprobs) for score in request.prompt_scores + request.scores]
        assert scores == [(expected[at], next_token(expected[:at])) for at in positions]


def test_prompts_that_arrive_together_compute_their_shared_pages_once():
    executor, requests = ToyExecutor(16, 32, 4), [request_for([1] * 10, 1) for _ in range(3)]
    run(Loop(executor, VOCABULARY, overlap=True), *requests)
    assert (executor.batches, [request.reused for request in requests]) == ([[10], [2, 2]], [0, 8, 8])


def test_the_same_ids_around_another_image_share_only_the_pages_before_it():
    loop = Loop(ToyExecutor(16, 32, 4), VOCABULARY, overlap=False)
    images = [types.SimpleNamespace(start=6, end=8, digest=digest) for digest in (b"a", b"b", b"a")]
    requests = [request_for([1] * 13, 1, images=[image]) for image in images]
    run(loop, *requests)
    assert [request.reused for request in requests] == [0, 4, 12]


def test_the_pages_of_a_failed_step_are_never_reused(monkeypatch):
    loop, again = Loop(ToyExecutor(16, 32, 4), VOCABULARY, overlap=True), request_for([1] * 10, 4)
    with monkeypatch.context() as patch:
        patch.setattr(ToyExecutor, "forward", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(loop, request_for([1] * 10, 4))
    run(loop, again)
    assert (again.reused, again.token_ids) == (0, alone([1] * 10, 4))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_penalty_counts_the_token_of_the_step_before(overlap):
    request = request_for([1], 10, frequency_penalty=2, ignore_eos=True)
    run(Loop(ToyExecutor(16, 32, 4), VOCABULARY, overlap), request)
    assert len(set(request.token_ids[1:])) == 10


def test_an_end_token_on_the_last_allowed_step_is_a_stop():
    request = request_for([1], 3, logit_bias={END: 100}, min_new_tokens=2)
    run(Loop(ToyExecutor(16, 32, 4), VOCABULARY, overlap=True), request)
    assert (request.token_ids.index(END), request.finish_reason) == (3, "stop")


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    executor = ToyExecutor(16, max_tokens=8, max_sequences=4)
    loop = Loop(executor, VOCABULARY, overlap=False)
    for length in (2, 18):
        loop.add(Request([1] * length, SamplingParams(max_tokens=9), context=32, end_ids=[], text=None))
    for _ in range(4):
        loop.step()
    assert executor.batches == [[2, 6], [1, 7], [1, 5], [1, 1]]
