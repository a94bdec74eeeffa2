"""KL from the float32 model in transformers, over the first 16 windows of 512 tokens of a text."""

import argparse
import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import lmkiln

WINDOWS, LENGTH = 16, 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.text.read_text("utf-8"), add_special_tokens=False, verbose=False).input_ids
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    scores = []
    with lmkiln.load(arguments.artifact) as engine:
        for window in torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH):
            expected = original(window[None]).logits[0, :-1].log_softmax(-1)
            actual = torch.from_numpy(engine.logits(window.tolist()))[:-1].log_softmax(-1)
            kl = F.kl_div(actual, expected, reduction="batchmean", log_target=True)
            agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
            scores.append([kl, agreement, F.nll_loss(actual, window[1:]), F.nll_loss(expected, window[1:])])
    kl, agreement, loss, original_loss = torch.tensor(scores).T
    figures = {
        "kl": kl.mean(),
        "kl_standard_error": kl.std() / math.sqrt(WINDOWS),
        "top1_agreement": agreement.mean(),
        "perplexity": loss.mean().exp(),
        "original_perplexity": original_loss.mean().exp(),
    }
    print(json.dumps({name: round(float(value), 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
