import pytest

from lmkiln.plugins.tensorrt.library import load_library


@pytest.fixture
def rtx():
    return load_library("tensorrt-rtx") or pytest.skip("needs tensorrt-rtx")


@pytest.fixture
def rtx_with_plugins(rtx):
    return rtx if rtx.release >= (1, 7) else pytest.skip("needs tensorrt-rtx 1.7")
