"""A tower's features, and the logits that they lead to, against transformers' InternVL."""

import pytest

import lmkiln
from tests.support.vision import families, models
from tests.support.vision.parity import check_artifact, check_parity

pytestmark = [pytest.mark.network, pytest.mark.usefixtures("npu")]


def test_transformers_layout(tmp_path):
    check_parity(models.make_native(tmp_path / "model"), tmp_path / "artifact", "float16", target="ascend")


def test_idefics3(tmp_path):
    check_parity(families.make_idefics(tmp_path / "model"), tmp_path / "artifact", "float16", target="ascend")


def test_the_large_tower(tmp_path):
    source = models.make_chat(tmp_path / "model", "llama", tower=models.LARGE_TOWER)
    check_parity(source, tmp_path / "artifact", "bfloat16", target="ascend")


def test_features_reach_both_ranks_of_an_awq_decoder(tmp_path, kept_ranks):
    source = models.make_chat(tmp_path / "model", scheme="awq")
    artifact = lmkiln.compile(source, tmp_path / "artifact", target="ascend", dtype="float16", tp=2)
    check_artifact(source, artifact, "float16")


def test_a_tower_whose_heads_cann_cannot_take_is_refused(tmp_path):
    source = models.make_native(tmp_path / "model", tower={"num_attention_heads": 8})
    with pytest.raises(lmkiln.Error, match="a multiple of 16, not 8"):
        lmkiln.compile(source, tmp_path / "artifact", target="ascend")
