"""Adapters that are named at load, against PEFT."""

import copy
import functools
import json

import peft
import pytest
import safetensors.torch
import torch

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.executors.base import Executor
from tests.conftest import QUICK_AWQ
from tests.interface.test_adapters import train
from tests.support import checkpoints, models
from tests.support.devices import EMULATED_HOPPER, GPU, OLDER
from tests.support.parity import TOLERANCE
from tests.support.server.running import events, read, serving
from tests.support.tensorrt import walker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # PEFT's advice

TOKENS = models.some_tokens(40)
GREEDY = {"max_tokens": 8, "ignore_eos": True}
SETTINGS = {
    "all": {"r": 16, "lora_alpha": 32, "rank_pattern": {"1.mlp.up_proj": 3}},
    "some": {"use_rslora": True, "lora_alpha": 16, "target_modules": r".*\.(v|qkv|down)_proj"},
}
BASES = {
    "float": (None, {}),
    "awq": (None, QUICK_AWQ),
    "act-order": ("gptq_act_order", {}),
    "w8a8": (None, QUICK_AWQ | {"quant": "smoothquant"}),
}
STACKS = {"qkv": ("q", "k", "v"), "o": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}


def unfolded(source, artifact):
    """The model in transformers, with the artifact's rounded weights in the checkpoint's own basis."""
    model, stored = models.transformers_model(source), Artifact(artifact)
    if "folds.safetensors" not in stored.manifest.files or stored.manifest.settings["quant"] == "none":
        return model
    folds = safetensors.torch.load(stored.read("folds.safetensors"))
    for index, layer in enumerate(model.model.layers):
        modules = dict([*layer.self_attn.named_children(), *layer.mlp.named_children()])
        for stack, parts in STACKS.items():
            name, linears = f"layers.{index}.{stack}", [modules[f"{part}_proj"] for part in parts]
            weight = models.stored_weight(lambda part, name=name: stored.tensor(f"{name}.{part}"))
            weight = weight * folds.get(f"{name}.output_scales", torch.ones(1))[:, None] / folds[f"{name}.input_scales"]
            for linear, rows in zip(linears, weight.split([each.out_features for each in linears]), strict=True):
                linear.weight.data = rows
    return model


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    @functools.cache
    def trained(family="llama"):
        folders = {name: tmp_path_factory.mktemp(name) for name in SETTINGS}
        for name, folder in folders.items():
            train(checkpoint(family), folder, **SETTINGS[name])
        return folders

    return trained


@pytest.fixture(scope="module")
def roomy(checkpoint, tmp_path_factory):
    return lmkiln.compile(checkpoint(), tmp_path_factory.mktemp("roomy"), target="onnx", kv_bits=16, lora_rank=16)


def check(checkpoint, folders, folder, base, degrees, family="llama", dtype="float32", **options):
    """An adapter must be as close to PEFT as the base is to transformers, in a mixed batch as when alone."""
    scheme, quantisation = BASES[base]
    source = checkpoints.make_quantised(folder / "model", scheme, family) if scheme else checkpoint(family)
    artifact = folder / "out"
    lmkiln.compile(source, artifact, tp=degrees, dtype=dtype, kv_bits=16, lora_rank=9, **quantisation, **options)
    oracles = {None: (plain := unfolded(source, artifact))}
    oracles |= {name: peft.PeftModel.from_pretrained(copy.deepcopy(plain), path) for name, path in folders.items()}
    expected = {name: models.transformers_logits(oracle, TOKENS) for name, oracle in oracles.items()}
    names = ["all", None, "some", "all"]
    prompts = [models.some_tokens(length, seed=length) for length in (19, 3, 1, 20)]
    for tp in degrees:
        with lmkiln.load(artifact, tp=tp, adapters=folders) as engine:
            errors = {
                name: models.worst_row_error(engine.logits(TOKENS, prefill=37, adapter=name), logits)
                for name, logits in expected.items()
            }
            mixed = engine.generate(prompts, per_prompt=[{"adapter": name} for name in names], **GREEDY)
        tolerance = TOLERANCE[dtype] + 2 * errors[None] * (base == "w8a8")
        assert max(errors.values()) < tolerance < 0.1, errors
        assert all(models.worst_row_error(expected[name], expected[None]) > 0.3 for name in folders)
        for name, done in zip(names, mixed, strict=True):
            logits = models.transformers_logits(oracles[name], done.prompt_token_ids + done.token_ids)[-9:-1, :258]
            assert (logits.max(1).values - logits[range(8), done.token_ids]).max() <= 4 * tolerance * logits.std()


@pytest.mark.parametrize(
    ("base", "degrees", "family"),
    [*((base, (1, 2), "llama") for base in BASES), ("act-order", (1,), "phi3"), ("float", (1,), "glm4")],
)
def test_onnx(checkpoint, adapters, tmp_path, base, degrees, family):
    check(checkpoint, adapters(family), tmp_path, base, degrees, family, target="onnx")


@pytest.mark.parametrize(
    ("card", "base", "degrees"),
    [*(GPU.param(base, (1, 2)) for base in BASES), *(card.param("awq", (1,)) for card in OLDER)],
)
def test_cuda(checkpoint, adapters, enter, tmp_path, card, base, degrees):
    check(checkpoint, adapters(), tmp_path, base, degrees, dtype="float16", target="cuda", arch=enter(card).name)


@pytest.mark.parametrize(("card", "base"), [GPU.param("float"), GPU.param("awq"), EMULATED_HOPPER.param("float")])
def test_the_plugins_walked_node_by_node(checkpoint, adapters, rtx, tmp_path, monkeypatch, card, base):
    architecture, _ = card.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    check(checkpoint, adapters(), tmp_path, base, (1,), dtype="float16", target="tensorrt", arch=architecture.name)


@pytest.mark.usefixtures("kept_builder", "quick_cubins")
def test_room_is_added_to_an_artifact_and_tensorrt_builds_it(rtx_with_plugins, checkpoint, tmp_path):
    lmkiln.compile(checkpoint(), tmp_path, target="onnx", kv_bits=16, **QUICK_AWQ)
    artifact = Artifact(lmkiln.compile(tmp_path, target="tensorrt", arch="sm_86", kv_bits=16, lora_rank=8))
    plan = artifact.manifest.plans[-1]
    assert str(plan.key).endswith("-lora16")
    assert sum(count for name, count in plan.ops.items() if name.startswith("Adapted")) == 8


def test_adapters_never_share_a_prefix(roomy, adapters):
    with lmkiln.load(roomy, adapters=adapters()) as engine:
        done = [engine.generate([TOKENS], adapter=name, **GREEDY)[0] for name in ("all", "some", None, "some")]
        with pytest.raises(lmkiln.UsageError, match=r"no adapter 'sql'. It has: all, some"):
            engine.chat([{"role": "user", "content": "Hi"}], adapter="sql")
    assert [each.cached_tokens for each in done] == [0, 0, 0, 32]
    assert len({tuple(each.token_ids) for each in done}) == 3


def test_the_probes_refuse_a_plan_that_misapplies_an_adapter(roomy, adapters, monkeypatch):
    hold = Executor.hold_adapter
    monkeypatch.setattr(Executor, "hold_adapter", lambda executor, slot, factors: hold(executor, 0, factors))
    with pytest.raises(lmkiln.CheckError, match=r"failed its probes .* with an adapter"):
        lmkiln.load(roomy, adapters=adapters())


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"r": 24}, "rank of 24, over the plan's 16. Compile with --lora-rank 24"),
        ("llama", {"use_dora": True}, "sets use_dora"),
        ("llama", {"modules_to_save": ["norm"]}, r"replaces model\..*norm.weight"),
        ("phi3", {}, r"changes model.layers.0.mlp.gate_up_proj, which is no"),
        (
            "qwen3",
            {"target_modules": ["q_proj"]},
            r"is for a .*q_proj of \[\d+, 128\], but this model's is \[128, 128\]",
        ),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_by_name(checkpoint, roomy, tmp_path, family, settings, message):
    train(checkpoint(family), tmp_path, **settings)
    with pytest.raises(lmkiln.UsageError, match=f"The adapter mine .*{message}"):
        lmkiln.load(roomy, adapters={"mine": tmp_path})


def test_a_plan_with_no_room_says_how_to_make_some(onnx_artifact, checkpoint, adapters, tmp_path):
    with pytest.raises(lmkiln.UsageError, match=r"no room for adapters.*--lora-rank 16"):
        lmkiln.load(onnx_artifact, adapters=adapters())
    with pytest.raises(lmkiln.UsageError, match="ascend target does not run adapters"):
        lmkiln.compile(checkpoint(), tmp_path, target="ascend", lora_rank=8)


def test_a_server_picks_the_adapter_by_model_and_streams_each_verified_token(roomy, adapters):
    folders, prompt = adapters(), TOKENS[:6] * 4
    with lmkiln.load(roomy, adapters=folders, speculate="off") as engine:
        expected = {name: engine.generate([prompt], adapter=name, max_tokens=60)[0] for name in ("some", None)}
    named = (f"{name}={folder}" for name, folder in folders.items())
    with serving(
        roomy, "--model-name", "base", "--adapters", *named, "--speculate", "ngram", module="lmkiln"
    ) as server:
        assert [model.id for model in server.client.models.list()] == ["base", "all", "some"]
        for model, done in zip(("some", "base"), expected.values(), strict=True):
            body = {"model": model, "prompt": prompt, "max_tokens": 60, "temperature": 0, "logprobs": 0, "stream": True}
            chunks = events(read(server.send("/v1/completions", body))[1])
            assert {chunk["model"] for chunk in chunks} == {model}
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == done.text
            assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == len(done.token_ids)
        status, text = read(server.send("/v1/completions", {"model": "sql", "prompt": "a"}))
        assert (status, json.loads(text)["error"]["message"][-22:]) == (404, "'base', 'all', 'some'.")
        counts = dict(
            line.split()
            for line in read(server.send("/metrics"))[1].splitlines()
            if "ed_tokens_total " in line[:40] and line[0] != "#"
        )
    assert float(counts["lmkiln_drafted_tokens_total"]) >= float(counts["lmkiln_accepted_tokens_total"]) > 0
