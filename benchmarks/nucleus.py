"""Top-p's threshold by histograms, against finding it by a sort."""

import functools
import json

import torch

from benchmarks.models import MODELS
from lmkiln.plugins.cuda.architectures import local_gpu
from lmkiln.plugins.cuda.timing import replay_us
from lmkiln.runtime.sampling.sampler import least_of_nucleus


def by_sorting(weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    ranked = weights.sort(descending=True).values
    running = ranked.cumsum(-1)
    return ranked.gather(1, (running < top_p * running[:, -1:]).sum(-1, keepdim=True))


def main() -> None:
    report = {"card": str(local_gpu())}
    for rows in (1, 16, 64, 256):
        logits = (4 * torch.randn(rows, MODELS["llama-3-8b"].vocabulary, device="cuda")).half().float()
        inputs = (logits - logits.max(-1, keepdim=True).values).exp(), torch.full((rows, 1), 0.9, device="cuda")
        ours, sort = (replay_us([functools.partial(way, *inputs)]) for way in (least_of_nucleus, by_sorting))
        report[rows] = {"histograms_us": round(ours), "sort_us": round(sort), "ratio": round(sort / ours, 2)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
