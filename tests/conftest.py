import functools
import gc
import os
import shutil

import hypothesis
import pytest
import torch

import lmkiln
import lmkiln.pipeline.stages  # before the emulator is installed, or its fakes would be imported by name for good
from lmkiln.plugins.cuda import nvrtc
from tests.support import models, quick_nvrtc

pytest_plugins = [f"tests.support.{area}.fixtures" for area in ("ascend", "distributed", "tensorrt", "vision")]

os.environ["LMKILN_VERIFY"] = "0"  # or each tiny compile would load transformers
os.environ["LMKILN_MAX_PERPLEXITY"] = "inf"  # the tiny models are untrained

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

QUICK_AWQ = {"quant": "awq", "calib_samples": 4, "calib_seqlen": 128}


def pytest_configure(config):
    config.addinivalue_line("markers", "real_model: runs downloaded weights, and is left to `make test-models`")
    config.addinivalue_line("markers", "clients: needs large client frameworks, and is left to `make test-clients`")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch and transformers have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def returned_gpu_memory(request):
    """Other workers share the card, and torch would keep each one's peak."""
    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def quick_cubins(monkeypatch):
    """For a test that builds a plan's kernels and runs none."""
    monkeypatch.setattr(nvrtc, "compile_source", quick_nvrtc.compile_source)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is a folder that tests share and must not change."""
    return functools.cache(lambda family="llama": models.make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def onnx_artifact(checkpoint, tmp_path_factory):
    """A float Llama, which tests share and must not change."""
    return lmkiln.compile(checkpoint(), tmp_path_factory.mktemp("onnx"), target="onnx")


@pytest.fixture
def model(checkpoint, tmp_path):
    """A Llama checkpoint of this test's own."""
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture
def artifact(onnx_artifact, tmp_path):
    """An artifact of this test's own."""
    return shutil.copytree(onnx_artifact, tmp_path / "artifact")
