import pytest

from tests.plugins.kernels.bench import Bench


@pytest.fixture
def bench(card, dtype, monkeypatch):
    return Bench(card, dtype, monkeypatch)
