import functools
import os

import psutil
import pytest

import lmkiln
from lmkiln.runtime.distributed import startup
from tests.support import ROOT


@pytest.fixture(scope="session")
def worker_pools():
    """Real processes, kept from one artifact to the next as torchrun's are, since each costs seconds of imports."""
    start, kept = startup.start_workers, {}

    def pool(size):
        key = size, startup.WORKER_MODULE, os.environ.get("EMULATED_ARCH"), os.environ.get("STAND_IN_HCCL")
        if key not in kept or kept[key].ended:
            kept[key] = start(size)
            kept[key].persistent = True
        return kept[key]

    yield pool
    for each in kept.values():
        each.close()


@pytest.fixture
def kept_ranks(request, worker_pools, monkeypatch):
    """Not on a GPU, where the idle ranks of a dozen pytest workers would hold half of the card's memory."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(startup, "start_workers", worker_pools)


@pytest.fixture
def enter(kept_ranks, monkeypatch):
    """`Card.enter` for every rank. The others also walk TensorRT's plugin graphs, where it is installed."""

    def on(card):
        monkeypatch.setattr(startup, "WORKER_MODULE", "tests.support.distributed.faked_worker")
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        if card.kind == "emulated":
            monkeypatch.setenv("EMULATED_ARCH", card.arch)
        return card.enter(monkeypatch)[0]

    return on


@pytest.fixture(scope="session")
def divided_artifact(checkpoint, tmp_path_factory):
    """A float Llama for one to three ranks, which tests share and must not change."""
    return lmkiln.compile(checkpoint(), tmp_path_factory.mktemp("divided"), target="onnx", tp=[1, 2, 3], kv_bits=16)


@pytest.fixture
def new_children():
    """Gives the living processes that this one has started since the test began."""
    children = functools.partial(psutil.Process().children, recursive=True)
    before = set(children())
    return lambda: sorted(set(children()) - before, key=lambda child: child.cmdline())
