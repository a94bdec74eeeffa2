import importlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import lmkiln
from tests.support import ROOT
from tests.support.ascend.prototypes import Huawei
from tests.support.ascend.wheels import TORCH_NPU

CANN = Path(__file__).with_name("cann")


@pytest.fixture(scope="session")
def wheel_cache(pytestconfig):
    return pytestconfig.cache.mkdir("wheels")


@pytest.fixture(scope="session")
def huawei(wheel_cache):
    return Huawei(TORCH_NPU.fetch(wheel_cache))


@pytest.fixture(scope="session")
def stand_in(wheel_cache, tmp_path_factory):
    """The module that stands in for pyACL, and the environment that a process needs to import it."""
    if shutil.which("g++") is None:
        pytest.skip("the stand-in for HCCL needs g++")
    wheel, folder = TORCH_NPU.fetch(wheel_cache), tmp_path_factory.mktemp("hccl")
    with zipfile.ZipFile(wheel) as archive:
        headers = tuple(f"torch_npu/include/third_party/{name}/inc/{name}/" for name in ("acl", "hccl"))
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(headers)])
    include, library = folder / "torch_npu" / "include", folder / "libhccl.so"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libhccl.so", f"-I{include}", f"-I{include}/third_party/acl/inc"]
    subprocess.run(["g++", *flags, CANN / "hccl.cpp", "-o", library], check=True)

    environment = {"STAND_IN_WHEEL": str(wheel), "STAND_IN_HCCL": str(library)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.syspath_prepend(CANN)
        module = importlib.import_module("acl")
    del sys.modules["acl"]  # or every later test would find an NPU
    return module, environment


@pytest.fixture
def atc(monkeypatch, tmp_path_factory):
    """Puts a stand-in for atc on PATH. atc() lists what it has built."""
    log = tmp_path_factory.mktemp("atc") / "log"
    log.touch()
    monkeypatch.setenv("STAND_IN_ATC_LOG", str(log))
    monkeypatch.setenv("PATH", str(CANN), prepend=os.pathsep)
    return lambda: log.read_text().splitlines()


@pytest.fixture
def npu(stand_in, atc, monkeypatch):
    """Makes this an Ascend host, for child processes too. The test must leave nothing on the NPU."""
    module, environment = stand_in
    monkeypatch.setitem(sys.modules, "acl", module)
    monkeypatch.setenv("PYTHONPATH", f"{CANN}{os.pathsep}{ROOT}", prepend=os.pathsep)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    module.npu.reset()
    yield module.npu
    assert set(module.npu.live()) <= {"device", "context"}


@pytest.fixture(scope="session")
def graphs_only(checkpoint, tmp_path_factory):
    """A float Llama from a machine without CANN, which tests share and must not change."""
    return lmkiln.compile(checkpoint(), tmp_path_factory.mktemp("ascend"), target="ascend")
