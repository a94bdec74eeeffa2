"""Both layouts on each target against transformers: features, prefill and decode, over several tiles and images."""

import pytest

from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER
from tests.support.vision import models
from tests.support.vision.parity import check_artifact, check_parity

CHECKPOINTS = {
    "native": models.make_native,
    "chat": models.make_chat,
    "lmdeploy-awq": lambda folder: models.make_chat(folder, scheme="awq"),
    "large-tower": lambda folder: models.make_chat(folder, "llama", tower=models.LARGE_TOWER, layer=-2),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [("native", "float32"), ("lmdeploy-awq", "float32"), ("large-tower", "float16")]
)
def test_onnx(tmp_path, name, dtype):
    check_parity(CHECKPOINTS[name](tmp_path / "model"), tmp_path / "out", dtype, target="onnx")


@pytest.mark.usefixtures("kept_ranks")
@pytest.mark.parametrize("tp", [1, 2])
def test_features_reach_every_rank(vision_checkpoint, vision_artifact, tp):
    check_artifact(vision_checkpoint("chat"), vision_artifact, "float32", tp)


@pytest.mark.parametrize(
    ("card", "name", "dtype"),
    [
        *(GPU.param(name, dtype) for name in CHECKPOINTS for dtype in ("float16", "bfloat16")),
        *(card.param("lmdeploy-awq", "float16") for card in OLDER),
        EMULATED_HOPPER.param("lmdeploy-awq", "float16"),
        EMULATED_AMPERE.param("large-tower", "bfloat16"),
    ],
)
def test_cuda(tmp_path, monkeypatch, card, name, dtype):
    architecture, _ = card.enter(monkeypatch)
    check_parity(CHECKPOINTS[name](tmp_path / "model"), tmp_path / "out", dtype, target="cuda", arch=architecture.name)
