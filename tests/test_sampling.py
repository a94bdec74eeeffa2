import pytest
import torch
import transformers

import lmkiln
from lmkiln.runtime.sampling import Sampling, sample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SETTINGS = [(1.0, 0, 1.0), (0.5, 5, 1.0), (1.5, 0, 0.7), (1.0, 8, 0.6), (1.0, 1000, 1.0)]


@pytest.mark.parametrize("device", DEVICES)
def test_each_rows_distribution_is_transformers_whatever_shares_its_batch(device):
    logits, draws = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(0)), 2000
    settings = [Sampling(temperature=t, top_k=k, top_p=p) for t, k, p in SETTINGS for _ in range(draws)]
    evenly = [(index % draws + 0.5) / draws for index in range(len(settings))]
    tokens, _ = sample(logits.expand(len(settings), -1).to(device), settings, evenly)
    for (temperature, top_k, top_p), chosen in zip(SETTINGS, tokens.cpu().split(draws), strict=True):
        scores = transformers.TopKLogitsWarper(top_k or 50)(None, logits / temperature)
        expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
        torch.testing.assert_close(chosen.bincount(minlength=50) / draws, expected, atol=1.01 / draws, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "setting", [Sampling(temperature=1e-4), Sampling(temperature=1e-30), Sampling(temperature=1, top_p=1e-4)]
)
def test_tiny_values_are_greedy(device, setting):
    logits = torch.tensor([[-30.0, 29, 30, 0]] * 2, dtype=torch.half, device=device)
    assert sample(logits, [setting] * 2, [0.0, 1 - 1e-12])[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"stop": [""]},
        {"max_token": 5},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(lmkiln.UsageError, match=next(iter(bad))):
        Sampling.resolve(bad, {})


def test_defaults_come_from_the_model():
    model = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
    assert Sampling.resolve({"top_k": 3, "top_p": None}, model) == Sampling(temperature=0.7, top_k=3, top_p=0.8)
    assert Sampling.resolve({}, {"temperature": 0}).greedy
    assert Sampling.resolve({"seed": 1}, {"temperature": 0}).temperature == 1
