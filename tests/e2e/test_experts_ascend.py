"""Mixtures of experts in CANN's operators, against transformers. An interpreter runs the graphs."""

import pytest
import torch

import lmkiln
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.reports import summary
from tests.conftest import QUICK_AWQ
from tests.e2e.test_experts import DOWN, scale_rows
from tests.e2e.test_experts_kernels import check
from tests.support import checkpoints, models
from tests.support.ascend.artifacts import graphs_in, plan_ops

pytestmark = [pytest.mark.network, pytest.mark.usefixtures("npu")]


@pytest.mark.parametrize("family", models.MIXTURES)
def test_each_family(huawei, checkpoint, tmp_path, family):
    check(checkpoint(family), tmp_path, "awq" if family in ("qwen2_moe", "gpt_oss") else "none", (1,), target="ascend")
    assert {"MoeGatingTopK", "MoeInitRoutingV3", "GroupedMatmul"} <= plan_ops(tmp_path).keys()
    for path in graphs_in(lmkiln.compile(tmp_path, tmp_path, target="ascend", tp=[2, 3])):
        huawei.check(huawei.parse(path.read_bytes()))


def test_act_order_experts_split_between_two_ranks_and_dealt_to_three(tmp_path):
    source = checkpoints.make_quantised(tmp_path / "model", "gptq_act_order", "qwen3_moe", 64, num_hidden_layers=1)
    check(source, tmp_path / "out", "none", (2, 3), target="ascend")
    assert [plan["experts"] for plan in summary.as_json(Artifact(tmp_path / "out"))["plans"]] == [["split"], ["dealt"]]


def test_gpt_oss_in_mxfp4_on_one_two_and_three_ranks(tmp_path):
    check(checkpoints.make_mxfp4(tmp_path / "model"), tmp_path / "out", "none", (1, 2, 3), target="ascend")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        (QUICK_AWQ | {"quant": "smoothquant"}, "float16"),
        (QUICK_AWQ | {"quant": "smoothquant"}, "bfloat16"),
        ({"quant": "fp8"}, "bfloat16"),
    ],
    ids=["w8a8-float16", "w8a8-bfloat16", "fp8"],
)
def test_coarser_rounding(checkpoint, tmp_path, options, dtype):
    """Here near-ties do flip, so only the median row is held to transformers."""
    source, tokens = checkpoint("mixtral"), models.some_tokens(60)
    lmkiln.compile(source, tmp_path, target="ascend", dtype=dtype, **options)
    expected = models.transformers_logits(models.transformers_model(source, tmp_path, types=[]), tokens)
    with lmkiln.load(tmp_path) as engine:
        assert row_errors(torch.from_numpy(engine.logits(tokens, prefill=56)), expected).median() < 0.05


@pytest.mark.parametrize(
    ("fault", "message"),
    [(scale_rows(DOWN, slice(128), 0), "the output of expert 0 "), (scale_rows("route.weight", 1, 0), "the router's")],
    ids=["expert", "router"],
)
def test_the_probes_refuse_and_free_the_npu(npu, checkpoint, tmp_path, monkeypatch, fault, message):
    artifact, original = lmkiln.compile(checkpoint("mixtral"), tmp_path, target="ascend"), Artifact.tensor
    monkeypatch.setattr(Artifact, "tensor", lambda self, name, cut=None: fault(name, original(self, name)))
    with pytest.raises(lmkiln.CheckError, match=message) as refusal:
        lmkiln.load(artifact)
    assert set(npu.live()) <= {"device", "context"}, refusal  # whose traceback still holds the session
