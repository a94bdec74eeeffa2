"""A plan with a planted fault must refuse to start."""

import dataclasses

import pytest
import torch

import lmkiln
from lmkiln.artifacts.probes import PROBES_FILE, Deviation, decode_probes, row_errors, sketch
from lmkiln.artifacts.reader import Artifact
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.cuda.launcher import Launcher
from lmkiln.runtime.loader import load_model
from lmkiln.runtime.probes import replay_probes
from tests.conftest import QUICK_AWQ
from tests.support.devices import EMULATED_HOPPER, GPU

on_cuda = pytest.mark.parametrize("card", [GPU.param(), EMULATED_HOPPER.param()])


def plant_in_kernel(monkeypatch, file, correct, faulty, only_if=""):
    """Builds the kernels of `file`, or those whose constants hold `only_if`, from an edited source."""
    text = nvrtc.kernel_files()[file]
    assert correct in text
    build = KernelSet.build

    def faulty_build(kernels, *arguments):
        for name, source in kernels.sources.items():
            if only_if in source:
                kernels.sources[name] = source.replace(f'#include "{file}"', text.replace(correct, faulty))
        return build(kernels, *arguments)

    monkeypatch.setattr(KernelSet, "build", faulty_build)


def compile_for(card, source, output, monkeypatch):
    architecture, _ = card.enter(monkeypatch)
    return lmkiln.compile(
        source, output, target="cuda", arch=architecture.name, dtype="float16", kv_bits=16, force=True, **QUICK_AWQ
    )


@on_cuda
def test_a_kernel_that_writes_nothing(card, checkpoint, tmp_path, monkeypatch):
    plant_in_kernel(monkeypatch, "gemm/gemm_mma.cuh", "  start_next_kernel();", "  return;", "ROWS = 1;")
    with pytest.raises(lmkiln.CheckError, match=r"failed its probes .* decode step of 1 rows"):
        lmkiln.load(compile_for(card, checkpoint(), tmp_path, monkeypatch))


@on_cuda
def test_a_decode_kernel_that_does_not_write_the_cache(card, checkpoint, tmp_path, monkeypatch):
    plant_in_kernel(
        monkeypatch, "attention/attention_decode.cuh", "if (brings_new_token && row_block == 0)", "if (false)"
    )
    with pytest.raises(lmkiln.CheckError, match=r"failed its probes .* in a decode step"):
        lmkiln.load(compile_for(card, checkpoint(), tmp_path, monkeypatch))


@on_cuda
def test_one_heads_q_bias_given_to_its_whole_group_in_decode(card, checkpoint, tmp_path, monkeypatch):
    """Prefill is right, so the answer would start well and then decay."""
    artifact = compile_for(card, checkpoint(), tmp_path, monkeypatch)
    # Steps of up to four rows, which only decoding makes here, read the bias of each group's first head.
    wrong_index = "(N == 256 && feature < 128 ? feature / 64 * 64 + feature % 32 : feature)"  # 2 x 2 heads of 32
    faulty = (
        nvrtc.kernel_files()["gemm/gemm.cuh"]
        .replace("(bias)[feature / 2]", f"(bias)[{wrong_index} / 2]")
        .replace("#pragma once", "")
    )
    assert wrong_index in faulty
    lmkiln.load(artifact).close()
    product = nvrtc.kernel_files()["gemm/chunk_product.cuh"].replace("#pragma once", "")
    product = product.replace('#include "gemm/gemm.cuh"', faulty)
    plant_in_kernel(monkeypatch, "gemm/gemm_mma.cuh", '#include "gemm/chunk_product.cuh"', product, "ROWS = 4;")
    with pytest.raises(lmkiln.CheckError, match=r"failed its probes .* in a decode step"):
        lmkiln.load(compile_for(card, checkpoint(), tmp_path, monkeypatch))


def test_no_tolerance_is_wide_enough_for_a_step_of_zeros(onnx_artifact, monkeypatch):
    executor = load_model(onnx_artifact).executor
    probes, forward = decode_probes(executor.artifact.read(PROBES_FILE), 16), executor.forward
    monkeypatch.setattr(executor, "forward", lambda batch: forward(batch) * (len(batch.seqs) != 5))
    with pytest.raises(lmkiln.CheckError, match="decode step of 5 rows"):
        replay_probes(executor, probes, Deviation(worst=1.5, median=0.4))


def test_a_near_tie_that_flips_in_the_rows_that_most_steps_repeat_is_not_the_median(onnx_artifact):
    executor = load_model(onnx_artifact).executor
    executor.plan = dataclasses.replace(executor.plan, probe_rows=(1, 129, 257, 385, 512))
    first, second = decode_probes(executor.artifact.read(PROBES_FILE), 16)
    first.expected[-16:] *= 1.03
    assert replay_probes(executor, [first, second], Deviation(worst=0.1, median=0.005)).worst > 0.02
    first.expected[:-16] *= 1.03
    with pytest.raises(lmkiln.CheckError, match="prefill, in the median"):
        replay_probes(executor, [first, second], Deviation(worst=0.1, median=0.005))


WEIGHT_FAULTS = {
    "two weights swapped": lambda name, read: read(
        {"layers.0.o.codes": "layers.1.o.codes", "layers.1.o.codes": "layers.0.o.codes"}.get(name, name)
    ),
    "a lost scale": lambda name, read: (
        read(name) / (2 if name == "layers.1.down.scales" else 1) if "scales" in name else read(name)
    ),
    "a scale lost from the logits, which keeps their direction": lambda name, read: (
        0.9 * read(name) if name == "norm.weight" else read(name)
    ),
}


@pytest.mark.parametrize("fault", WEIGHT_FAULTS)
@pytest.mark.parametrize("card", [None, GPU.param()], ids=lambda card: str(card or "onnx"))
def test_faults_in_the_weights(card, fault, checkpoint, tmp_path, monkeypatch):
    if card:
        compile_for(card, checkpoint(), tmp_path, monkeypatch)
    else:
        lmkiln.compile(checkpoint(), tmp_path, target="onnx", kv_bits=16, **QUICK_AWQ)
    lmkiln.load(tmp_path).close()
    original = Artifact.tensor
    monkeypatch.setattr(
        Artifact, "tensor", lambda self, name, cut=None: WEIGHT_FAULTS[fault](name, lambda n: original(self, n))
    )
    with pytest.raises(lmkiln.CheckError, match="failed its probes"):
        lmkiln.load(tmp_path)


def test_probes_reach_every_kernel_variant(checkpoint, tmp_path, monkeypatch):
    compile_for(EMULATED_HOPPER, checkpoint(), tmp_path, monkeypatch)
    unreached, run = {}, Launcher.run

    def recording(launcher, *arguments):
        variant = run(launcher, *arguments)
        left = unreached.setdefault(launcher, list(launcher.routine.variants))
        unreached[launcher] = [other for other in left if other.launches != variant.launches]
        return variant

    monkeypatch.setattr(Launcher, "run", recording)
    lmkiln.load(tmp_path).close()
    assert len(unreached) >= 7
    assert not any(unreached.values())


def test_every_logit_counts_and_nan_never_passes():
    logits = torch.randn(1, 2000)
    for column in (0, 777, 1999):
        for fault in (30.0, torch.nan):
            changed = logits.clone()
            changed[0, column] += fault
            assert row_errors(sketch(changed), sketch(logits)) > 0.5
    assert row_errors(sketch(logits + 5), sketch(logits)) < 1e-5
