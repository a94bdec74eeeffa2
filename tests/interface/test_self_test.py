"""`lmkiln doctor --self-test`."""

import json
import os

import pytest
import torch

import lmkiln
from lmkiln.artifacts.formats import FORMATS
from lmkiln.compiler.backends import targets
from lmkiln.plugins.cuda import architectures
from lmkiln.runtime.sampling.torch_sampler import TorchSampler
from lmkiln.self_test import runner
from lmkiln.self_test.case import SCHEMES, Case, run_case
from tests.interface.test_doctor import A10, V100

# Run by every new Python process: int4's zero points reach ONNX Runtime off by one, and int8 crashes.
FAULTS = """
import os, sys
if '"int8"' in sys.orig_argv[-1]:
    os.abort()
from lmkiln.artifacts.formats import int4_vendors
pack = int4_vendors.pack_nibbles
int4_vendors.pack_nibbles = lambda zeros: pack(15 - zeros)
"""


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_format_passes_on_the_cpu(tmp_path, scheme):
    assert run_case(Case("onnx", True, scheme), tmp_path).startswith("onnx-tp1-")


def test_every_format_has_a_case():
    assert {name.replace("int8_g", "w8a16_g").partition("_g")[0] for name in FORMATS} == set(SCHEMES)


def test_an_npu_passes(npu, tmp_path):
    assert run_case(Case("ascend", True, "int4"), tmp_path).startswith("ascend-")


def test_a_fault_that_the_probes_cannot_see_fails(tmp_path, monkeypatch):
    choose = TorchSampler.choose
    monkeypatch.setattr(TorchSampler, "choose", lambda self, logits, rows: choose(self, logits.flip(0), rows))
    with pytest.raises(lmkiln.CheckError, match="passed its probes, but answered"):
        run_case(Case("onnx", True, "float"), tmp_path)


@pytest.mark.parametrize(("card", "count", "degrees"), [(A10, 1, {1}), (V100, 6, {1, 2, 4, 6})])
def test_the_cases_follow_the_machine(monkeypatch, card, count, degrees):
    for module in (architectures, targets):
        monkeypatch.setattr(module, "local_gpu", lambda: card)
    monkeypatch.setattr(targets, "torch_unsupported_reason", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    cases = list(runner._cases("cuda", True))
    assert {(case.scheme, case.tp) for case in cases} == {(scheme, tp) for scheme in SCHEMES for tp in degrees}
    assert any(case.act_bits == 8 for case in cases) == (card is A10)


def test_the_table_shows_a_planted_fault_and_a_crash_beside_what_passes(lmkiln_cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    cases = [Case("onnx", True, scheme) for scheme in ("float", "int4", "int8")]
    monkeypatch.setattr(runner, "_cases", lambda target, plugins: cases if target == "onnx" else [])
    status, out, error = lmkiln_cli("doctor", "--self-test")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("| onnx")]
    assert [(row[1], row[4]) for row in rows] == [("float", "passed"), ("int4", "failed"), ("int8", "failed")]
    assert ("failed its probes" in rows[1][6], rows[2][6]) == (True, "Aborted.")
    assert (status, "1 of the self-test's 3 cases passed" in error) == (1, True)


@pytest.mark.gpu
def test_everything_passes_on_a_gpu(lmkiln_cli):
    status, out, _ = lmkiln_cli("doctor", "--self-test", "--json")
    outcomes = json.loads(out)["self_test"]
    failed = [outcome for outcome in outcomes if outcome["status"] == "failed"]
    assert (status, failed) == (0, []), "\n".join(map(str, failed))
    assert any(outcome["target"] == "cuda" and outcome["case"] for outcome in outcomes)
