import functools

import pytest

import lmkiln
from tests.support.vision import models


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """vision_checkpoint(layout) is a folder that tests share and must not change."""
    makers = {"native": models.make_native, "chat": models.make_chat}
    return functools.cache(lambda layout: makers[layout](tmp_path_factory.mktemp(layout) / "model"))


@pytest.fixture(scope="session")
def vision_artifact(vision_checkpoint, tmp_path_factory):
    """The makers' layout in float, for one rank or two. Tests share it and must not change it."""
    output = tmp_path_factory.mktemp("vision")
    return lmkiln.compile(vision_checkpoint("chat"), output, target="onnx", tp=[1, 2], kv_bits=16)
