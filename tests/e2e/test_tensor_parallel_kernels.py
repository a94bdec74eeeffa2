"""The plans of our kernels, with every rank on one card."""

import pytest
import torch

import lmkiln
from lmkiln.pipeline import lowering
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.runtime import loader
from lmkiln.runtime.distributed.executor import DistributedExecutor
from tests.e2e.test_tensor_parallel import CASES, TOKENS, W8A8, error_against_one_rank
from tests.support import models
from tests.support.devices import EMULATED_AMPERE, GPU
from tests.support.parity import TOLERANCE
from tests.support.tensorrt import walker

PROMPTS = [models.some_tokens(length, seed=length) for length in (1, 5, 66)]
FP8 = 4 * W8A8  # rounding to E4M3 adds four times the noise of int8, on these activations


def compile_case(case, folder, architecture, **settings):
    make, options = CASES[case]
    settings = {"target": "cuda", "dtype": "float16", "kv_bits": 16, **options, **settings}
    return lmkiln.compile(make(folder / "model"), folder / "out", arch=architecture.name, **settings)


def check_generation(engine, tolerance):
    """On a GPU each token reaches the next step on the device, and so the other ranks by a collective."""
    for prompt, done in zip(
        PROMPTS, engine.generate(PROMPTS, max_tokens=5, temperature=0, ignore_eos=True), strict=True
    ):
        logits = torch.from_numpy(engine.logits(prompt + done.token_ids))[len(prompt) - 1 : -1, :258]
        assert (logits.max(-1).values - logits[range(5), done.token_ids]).max() <= 4 * tolerance * logits.std()


@pytest.mark.parametrize(
    ("card", "case", "degrees", "dtype", "kv_bits"),
    [
        GPU.param("float-tied-head", (2, 4), "bfloat16", 16),
        GPU.param("awq", (2, 4), "float16", 8),
        GPU.param("gptq-act-order", (2, 4), "float16", 16),
        GPU.param("fp8", (2, 4), "float16", 16),
        GPU.param("w8a8", (2, 4), "float16", 16),
        EMULATED_AMPERE.param("float", (2,), "float16", 16),
    ],
)
def test_ranks_that_share_a_card_match_one(enter, tmp_path, card, case, degrees, dtype, kv_bits):
    architecture = enter(card)
    artifact = compile_case(case, tmp_path, architecture, tp=[1, *degrees], dtype=dtype, kv_bits=kv_bits)
    rounded = {"w8a8": W8A8, "fp8": FP8} if architecture.has_fp8 else {"w8a8": W8A8}
    tolerance = rounded.get(case, 0.02 if kv_bits == 8 else TOLERANCE[dtype])
    for tp in degrees:
        assert error_against_one_rank(artifact, tp) < tolerance
    with lmkiln.load(artifact, tp=degrees[-1]) as engine:
        check_generation(engine, tolerance)


@pytest.mark.parametrize(("card", "family"), [GPU.param(family) for family in models.VARIANTS])
def test_each_variant_on_two_ranks(enter, checkpoint, tmp_path, card, family):
    lmkiln.compile(
        checkpoint(family), tmp_path, target="cuda", arch=enter(card).name, tp=[1, 2], kv_bits=16, dtype="float16"
    )
    assert error_against_one_rank(tmp_path, 2) < TOLERANCE["float16"]


@pytest.mark.parametrize(("card", "case"), [GPU.param("gptq-act-order"), EMULATED_AMPERE.param("float")])
def test_the_collective_plugins_walked_node_by_node(rtx, enter, tmp_path, monkeypatch, card, case):
    architecture = enter(card)
    walker.install(monkeypatch, rtx)
    artifact = compile_case(case, tmp_path, architecture, target="tensorrt", tp=[1, 2])
    assert error_against_one_rank(artifact, 2) < TOLERANCE["float16"]


@pytest.mark.parametrize(("card", "target"), [GPU.param("cuda"), GPU.param("tensorrt"), EMULATED_AMPERE.param("cuda")])
def test_a_group_of_one_runs_nccl_within_cuda_graphs(request, tmp_path, monkeypatch, card, target):
    """NCCL takes one rank to a card, so here one rank gets every collective that a partition has."""
    architecture, device = card.enter(monkeypatch)
    if target == "tensorrt":
        walker.install(monkeypatch, request.getfixturevalue("rtx"))
    monkeypatch.setattr(lowering, "split", lowering.partition)
    monkeypatch.setattr(loader, "_open", DistributedExecutor)
    calls, route = set(), Communicator._route

    def recording(group, x, options):
        backend, options = route(group, x, options)
        calls.add((type(options).__name__, backend.name(), x.is_cuda and torch.cuda.is_current_stream_capturing()))
        return backend, options

    monkeypatch.setattr(Communicator, "_route", recording)
    with lmkiln.load(compile_case("float", tmp_path, architecture, target=target)) as engine:
        expected = models.transformers_logits(models.transformers_model(tmp_path / "model"), TOKENS)
        assert models.worst_row_error(engine.logits(TOKENS, prefill=60), expected) < TOLERANCE["float16"]
        check_generation(engine, TOLERANCE["float16"])
    how = ("nccl", True) if device.type == "cuda" else ("gloo", False)
    assert {("AllreduceOptions", *how), ("AllgatherOptions", *how)} <= calls


@pytest.mark.gpu
def test_onnx_runtime_where_there_is_a_gpu(kept_ranks, divided_artifact):
    assert error_against_one_rank(divided_artifact, 2) < TOLERANCE["float32"]
