"""Speculation changes how soon an answer comes, and nothing else. `test_scheduler.py` holds its pages and slots."""

import collections
import math
import random

import pytest
import torch

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.core.speculation import speculator
from lmkiln.runtime.core.speculation.model import ModelProposer
from lmkiln.runtime.core.speculation.ngram import NgramProposer
from lmkiln.runtime.core.speculation.policy import Policy
from tests.conftest import QUICK_AWQ
from tests.runtime.test_scheduler import request_for
from tests.support import models
from tests.support.devices import EMULATED_HOPPER, GPU
from tests.support.mtp import Mtp
from tests.support.parity import TOLERANCE
from tests.support.tensorrt import walker

FAMILY = "mistral"  # a tiny model with a tied head only repeats itself
PROMPTS = [models.some_tokens(length, seed=length) for length in (1, 30, 75)]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.3, "top_p": 0.9, "seed": 1, "logprobs": 2},
    {"temperature": 0.2, "seed": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.05},
    {"temperature": 0, "structured_outputs": {"regex": "[a-m]{30}"}},
]


def answers(engine, **more):
    prompts = [prompt for prompt in PROMPTS for _ in SETTINGS]
    return engine.generate(prompts, per_prompt=SETTINGS * len(PROMPTS), **{"max_tokens": 45} | more)


def assert_same(actual, expected):
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
        assert [score.logprob for score in ours.logprobs] == pytest.approx(
            [x.logprob for x in plain.logprobs], abs=1e-3
        )


def similar_model(folder):
    """A draft that is often right."""
    models.make_model(folder, FAMILY)
    noise = torch.Generator().manual_seed(0)
    weights = models.read_weights(folder).items()
    models.write_weights(folder, {name: x + 0.01 * torch.randn(x.shape, generator=noise) for name, x in weights})
    return folder


@pytest.fixture(scope="module")
def drafted(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafted")
    draft = similar_model(folder / "draft")
    return lmkiln.compile(checkpoint(FAMILY), folder / "out", draft=draft, target="onnx", kv_bits=16, tp=(1, 2))


@pytest.fixture(scope="module")
def plain(drafted):
    with lmkiln.load(drafted, speculate="off") as engine:
        return answers(engine)


def propose_with(monkeypatch, truths, right=0.7):
    """Has `ngram` draft each answer's true tokens, but for some."""
    chance = random.Random(0)

    def propose(proposer, requests, counts):
        drafts = []
        for request, count in zip(requests, counts, strict=True):
            known = request.token_ids
            rest = next((truth[len(known) :] for truth in truths if truth[: len(known)] == known), [])
            drafts.append([token if chance.random() < right else token ^ 1 for token in [*rest, 0, 0][:count]])
        return drafts

    monkeypatch.setattr(NgramProposer, "confidence", lambda proposer, request: 0)
    monkeypatch.setattr(NgramProposer, "propose", propose)


def whole(completions):
    return [done.prompt_token_ids + done.token_ids for done in completions]


@pytest.mark.parametrize(("speculate", "tp"), [("draft", 1), ("draft", 2), ("ngram", 1), ("auto", 1)])
def test_every_kind_of_request_gets_its_plain_answer(drafted, plain, speculate, tp):
    with lmkiln.load(drafted, speculate=speculate, tp=tp) as engine:
        assert_same(done := answers(engine), plain)
    drafts, accepted = (sum(getattr(each, f"{name}_tokens") for each in done) for name in ("drafted", "accepted"))
    assert drafts > accepted
    assert accepted > {"draft": 50, "ngram": 0, "auto": -1}[speculate]
    assert not any(each.drafted_tokens for each in plain)


def test_a_model_that_drafts_for_itself_is_always_right_even_after_preemption_or_from_cached_pages(
    checkpoint, tmp_path, monkeypatch
):
    itself = lmkiln.compile(checkpoint(FAMILY), tmp_path / "draft", target="onnx", kv_bits=16)
    lmkiln.compile(checkpoint(FAMILY), tmp_path / "out", draft=itself, target="onnx", kv_bits=16)
    prompts = [models.some_tokens(length, seed=1) for length in (70, 100, 33)]
    with lmkiln.load(tmp_path / "out", speculate="draft") as engine:
        engine._loop.scheduler.pages.count = 9
        done = [each for _ in range(2) for each in engine.generate(prompts, max_tokens=70, ignore_eos=True)]
        assert engine._loop.scheduler.preemptions > 0
    assert all(each.accepted_tokens == each.drafted_tokens > 30 for each in done)


@pytest.mark.parametrize("ending", ["max_tokens", "stop_token_ids", "stop"])
def test_an_answer_may_end_inside_an_accepted_run(drafted, monkeypatch, ending):
    spelt = {"max_tokens": 20, "structured_outputs": {"regex": "[a-z]{20}"}} if ending == "stop" else {"max_tokens": 20}
    with lmkiln.load(drafted, speculate="off") as engine:
        [full] = engine.generate(PROMPTS[:1], **spelt)
        endings = {"max_tokens": 7, "stop_token_ids": full.token_ids[5:6], "stop": full.text[4:7]}
        [expected] = engine.generate(PROMPTS[:1], **spelt | {ending: endings[ending]})
    propose_with(monkeypatch, whole([full]), right=1)
    with lmkiln.load(drafted, speculate="ngram") as engine:
        assert_same(done := engine.generate(PROMPTS[:1], **spelt | {ending: endings[ending]}), [expected])
        assert "".join(engine.stream(PROMPTS[0], **spelt | {ending: endings[ending]})) == expected.text
    assert len(expected.token_ids) < 10
    assert done[0].accepted_tokens >= 3


@pytest.mark.parametrize("biased", [False, True])
def test_the_sampled_distribution_is_the_models_own(drafted, monkeypatch, biased):
    """Pearson's test of the third token, which is drafted. The planted bias accepts one in five of the wrong drafts."""
    if biased:
        verify, chance = speculator.verify, random.Random(0)

        def lenient(scheduled, logits, *others):
            for row, entry in zip(
                torch.tensor([0] + [e.outputs for e in scheduled]).cumsum(0), scheduled, strict=False
            ):
                if entry.draft and chance.random() < 0.2:
                    logits[row, entry.draft[0]] += 100
            return verify(scheduled, logits, *others)

        monkeypatch.setattr("lmkiln.runtime.core.loop.verify", lenient)
    allowed, prompt = [5, 6, 7], [1, 2]
    settings = {"max_tokens": 4, "temperature": 2, "logit_bias": dict.fromkeys(allowed, 100), "n": 16}
    with lmkiln.load(drafted, speculate="ngram") as engine:
        monkeypatch.setattr(NgramProposer, "confidence", lambda proposer, request: 0)
        monkeypatch.setattr(NgramProposer, "propose", lambda proposer, requests, counts: [[5]] * len(requests))
        done = [each for seed in range(0, 960, 16) for each in engine.generate([prompt], seed=seed, **settings)]
        chances = {
            start: torch.from_numpy(engine.logits([*prompt, *start])[-1, allowed] / 2).softmax(0)
            for start in {tuple(each.token_ids[:2]) for each in done}
        }
    assert all(each.drafted_tokens for each in done)
    seen = collections.Counter(each.token_ids[2] for each in done)
    expected = sum(chances[tuple(each.token_ids[:2])] for each in done).tolist()
    statistic = sum((seen[token] - count) ** 2 / count for token, count in zip(allowed, expected, strict=True))
    assert (math.exp(-statistic / 2) < 0.001) == biased  # its p-value, with two degrees of freedom


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_small"])
def test_recurrent_state_and_windows_are_exact_after_rejections(checkpoint, tmp_path, monkeypatch, family):
    lmkiln.compile(checkpoint(family), tmp_path, target="onnx", kv_bits=16)
    with lmkiln.load(tmp_path, speculate="off") as engine:
        expected = answers(engine)
    propose_with(monkeypatch, whole(expected))
    with lmkiln.load(tmp_path, speculate="ngram") as engine:
        assert_same(done := answers(engine), expected)
    assert sum(each.drafted_tokens for each in done) > sum(each.accepted_tokens for each in done) > 50


def check_mtp(folder, monkeypatch, family, degrees=(1,), dtype="float32", **options):
    """At every step, the drafts' logits are those of the reference, whatever was accepted or cached before."""
    settings = {"num_experts": 2} if family == "qwen3_next" else {}
    mtp = Mtp(source := models.make_model(folder / "model", family, **settings))
    artifact = lmkiln.compile(source, folder / "out", tp=degrees, dtype=dtype, kv_bits=16, **options)
    assert Artifact(artifact).manifest.settings["draft"] == "the checkpoint's MTP layer"
    errors, propose, logits = [], ModelProposer.propose, []

    def noting_logits(proposer, batch):
        logits.append(proposer._executor.forward(batch).clone())
        return logits[-1].argmax(-1)

    def checking(proposer, requests, counts):
        logits.clear()
        [request], [draft] = requests, (drafts := propose(proposer, requests, counts))
        expected = mtp.draft_logits(request.token_ids, len(draft))
        agreed = 1 + [*(expected.argmax(1) == torch.tensor(draft)).tolist(), False].index(False)
        errors.append(models.worst_row_error(torch.cat(logits)[:agreed], expected[:agreed]))
        return drafts

    monkeypatch.setattr(ModelProposer, "_likeliest", noting_logits)
    monkeypatch.setattr(ModelProposer, "propose", checking)
    for tp in degrees:
        with lmkiln.load(artifact, speculate="mtp", tp=tp) as engine:
            done = [engine.generate([models.some_tokens(70)], max_tokens=7, ignore_eos=True)[0] for _ in range(2)]
        assert done[1].cached_tokens == 64
        chosen = models.transformers_logits(mtp.model, whole(done)[1])[69:-1, :258]
        assert (chosen.max(1).values - chosen[range(7), done[1].token_ids]).max() <= 20 * TOLERANCE[dtype]
    assert len(errors) >= 6 * len(degrees)
    assert max(errors) < 4 * TOLERANCE[dtype]


@pytest.mark.parametrize(("family", "degrees"), [("qwen3_5_text", (1, 2)), ("glm4_moe", (1,))])
def test_mtp_on_onnx(tmp_path, monkeypatch, family, degrees):
    check_mtp(tmp_path, monkeypatch, family, degrees, target="onnx")


@pytest.mark.parametrize(
    ("card", "family", "target", "degrees"),
    [
        GPU.param("qwen3_5_text", "cuda", (1, 2)),
        GPU.param("qwen3_next", "cuda", (1,)),
        GPU.param("qwen3_5_text", "tensorrt", (1,)),
        EMULATED_HOPPER.param("qwen3_5_text", "tensorrt", (1,)),
    ],
)
def test_mtp_on_our_kernels(request, enter, tmp_path, monkeypatch, card, family, target, degrees):
    arch = enter(card).name
    if target == "tensorrt":
        walker.install(monkeypatch, request.getfixturevalue("rtx"))
    check_mtp(tmp_path, monkeypatch, family, degrees, "float16", target=target, arch=arch)


def test_mtp_shares_a_quantised_head_whose_norm_is_left_unscaled(tmp_path):
    Mtp(source := models.make_model(tmp_path / "model", "qwen3_5_text"))
    options = QUICK_AWQ | {"quant_head": True, "target": "onnx", "kv_bits": 16}
    artifact = Artifact(lmkiln.compile(source, tmp_path / "out", **options))
    stored = next(x for name, x in models.read_weights(source).items() if name.endswith("model.norm.weight"))
    assert torch.equal(artifact.tensor("norm.weight"), stored + 1)
    assert b"logits.codes" in artifact.read("draft.onnx")
    assert b"logits.codes" not in artifact.read("weights/draft-00000.safetensors")


@pytest.mark.parametrize("card", [GPU.param()])
@pytest.mark.parametrize(
    ("family", "speculate", "options"),
    [
        (FAMILY, "draft", {"tp": 2}),
        (FAMILY, "draft", {"kv_bits": 8}),
        (FAMILY, "ngram", QUICK_AWQ),
        ("qwen3_5_text", "ngram", {}),
        ("gemma4_small", "ngram", {"kv_bits": 4}),
    ],
)
def test_on_a_gpu_greedy_tokens_differ_only_at_near_ties(
    checkpoint, enter, tmp_path, monkeypatch, card, family, speculate, options
):
    draft = similar_model(tmp_path / "draft") if speculate == "draft" else None
    plan = {"target": "cuda", "arch": enter(card).name, "dtype": "float16", "kv_bits": 16} | options
    artifact = lmkiln.compile(checkpoint(family), tmp_path / "out", draft=draft, **plan)
    with lmkiln.load(artifact, speculate="off") as engine:
        expected = answers(engine, logprobs=2)
    propose_with(monkeypatch, whole(expected))
    with lmkiln.load(artifact, speculate=speculate) as engine:
        done = answers(engine, logprobs=2)
    assert sum(each.accepted_tokens for each in done) > 50
    for ours, theirs in zip(done[:: len(SETTINGS)], expected[:: len(SETTINGS)], strict=True):
        parting = next(
            (a for a, b in zip(ours.logprobs, theirs.logprobs, strict=False) if a.token_id != b.token_id), None
        )
        first, second = parting.top_logprobs.values() if parting else (0, 0)
        assert first - second < (0.02 if plan["kv_bits"] == 16 else 0.2)


def test_what_cannot_draft_is_refused(checkpoint, model, onnx_artifact, tmp_path):
    tokenizer = models.byte_tokenizer()
    (model / "tokenizer.json").write_text(tokenizer.to_str().replace('"a":', '"ab":'))
    for options, message in [
        ({"draft": model}, "has another vocabulary .* 2 tokens are not in both"),
        ({"draft": checkpoint("qwen3_5_text")}, "has recurrent layers"),
        ({"draft": checkpoint(), "target": "ascend"}, "ascend target does not run drafts"),
    ]:
        with pytest.raises(lmkiln.UsageError, match=message):
            lmkiln.compile(checkpoint(), tmp_path / "out", **options)
    for speculate, message in [("draft", "compile --draft"), ("mtp", "holds an MTP layer"), ("eagle", "Choose from")]:
        with pytest.raises(lmkiln.UsageError, match=message):
            lmkiln.load(onnx_artifact, speculate=speculate)


@pytest.mark.parametrize(
    ("tokens", "grade", "draft"),
    [
        ([1, 2, 3, 4], None, []),
        ([7, 1, 2, 3, 4, 5, 9, 1, 2, 6, 7, 1, 2], 3, [3, 4, 5]),  # the longest match, and not the latest
        ([5, 1, 2, 1, 2], 2, [1, 2, 1]),
        ([0xD800, 200_000, 4, 0xD800, 200_000], 2, [4, 0xD800, 200_000]),
    ],
)
def test_ngram_drafts_what_followed_the_longest_match(tokens, grade, draft):
    proposer, request = NgramProposer(), request_for(tokens, 9)
    assert (proposer.confidence(request), proposer.propose([request], [3])) == (grade, [draft])


def simulated_speed(sequences, right, row_cost, steps=6000, stall=0):
    """Of `auto`, over the plain speed, where each drafted row adds that share to a step. `right` takes the step.

    The first verifying step takes `stall` steps longer.
    """
    policy, chance, tokens, seconds = Policy(), random.Random(0), 0, 0.0
    for step in range(steps):
        depth = policy.depth(sequences, {0: sequences}, 256 - sequences)
        accepted = [
            [*(chance.random() < right(step) for _ in range(depth)), False].index(False) for _ in range(sequences)
        ]
        cost = 1 + 0.2 * bool(depth) + row_cost * depth * sequences
        if depth:
            cost, stall = cost + stall, 0
            policy.note_verified(sequences, depth, [(0, depth, count) for count in accepted], cost, is_typical=True)
        else:
            policy.note_plain(sequences, cost)
        tokens, seconds = tokens + 1 + sum(accepted) / sequences, seconds + cost
    return tokens / seconds


@pytest.mark.parametrize(
    ("sequences", "right", "row_cost", "least"),
    [
        (1, lambda step: 0, 0.02, 0.98),
        (1, lambda step: 0, 0.5, 0.98),  # as on a CPU
        (32, lambda step: 0.7, 0.03, 0.98),  # right, but under load
        (1, lambda step: 0.7, 0.02, 2.15),  # a fixed depth gives 2.35 at best
        (1, lambda step: 0.9 * (step // 1000 % 2), 0.02, 1.9),
    ],
)
def test_auto_gains_what_there_is_to_gain_and_otherwise_loses_little(sequences, right, row_cost, least):
    assert simulated_speed(sequences, right, row_cost) > least


@pytest.mark.parametrize(("sequences", "pause"), [(1, 60), (8, 60), (8, 6)])
def test_one_pause_of_the_host_costs_auto_only_that_pause(sequences, pause):
    steady, stalled = (simulated_speed(sequences, lambda step: 0.7, 0.01, stall=stall) for stall in (0, pause))
    assert stalled > 0.97 * steady > 1.5


def test_a_depth_is_given_up_after_two_slow_steps_and_not_after_one():
    policy, depths = Policy(), []
    for _ in range(3):
        policy.note_plain(1, 1.0)
    for _ in range(3):
        depths.append(depth := policy.depth(1, {0: 1}, 255))
        policy.note_verified(1, depth, [(0, depth, 1)], 1.9, is_typical=True)
    assert depths[0] == depths[1] != depths[2]


def test_steps_that_are_always_as_slow_as_a_pause_are_not_excused():
    """Only the first is, so the run is long enough for that one to count for little."""
    assert simulated_speed(1, lambda step: 0, 20, steps=30_000) > 0.98


@pytest.mark.real_model
@pytest.mark.parametrize("speculate", ["draft", "ngram"])
def test_smollm2_gives_its_plain_tokens(tmp_path_factory, speculate):
    name, output = "HuggingFaceTB/SmolLM2-{}-Instruct", tmp_path_factory.getbasetemp() / "smollm2-drafted"
    lmkiln.compile(name.format("360M"), output, draft=name.format("135M"), target="onnx", dtype="float32", kv_bits=16)
    code = "def mean(values):\n    total = 0\n    for x in values:\n        total += x\n    return total / len(values)"
    questions = [f"Rename `total` to `result`, and give the whole function.\n\n{code}", "Why is the sky blue?"]
    chats = [[{"role": "user", "content": question}] for question in questions for _ in range(2)]
    settings = {"per_prompt": [{"temperature": 0}, {"temperature": 0.7, "seed": 3}] * 2, "max_tokens": 48}
    with lmkiln.load(output, speculate="off") as engine:
        expected = engine.generate(chats, **settings)
    with lmkiln.load(output, speculate=speculate) as engine:
        assert_same(done := engine.generate(chats, **settings), expected)
    assert done[0].accepted_tokens > 10
