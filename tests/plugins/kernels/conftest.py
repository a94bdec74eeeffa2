import pytest
import torch

from tests.plugins.kernels.bench import Bench


@pytest.fixture
def bench(card, dtype, monkeypatch):
    yield Bench(card, dtype, monkeypatch)
    torch.cuda.empty_cache()  # the long references take gigabytes, and other workers share the card
