"""The `lmkiln` command, with a model that can be told what to do.

It says whatever its prompt has between the last two tildes, and then ends. A prompt with "^slow" takes its time over
each token, one with "^nan" gets such logits, and one with "^fail" breaks the executor.
"""

import time

import torch

from lmkiln.cli import main
from lmkiln.runtime.core.loop import Loop

END = 257
TILDE, CARET = ord("~") - ord("!"), ord("^") - ord("!")  # ids in the tests' byte tokenizer
_forward = Loop._forward


def scripted_forward(loop, scheduled):
    logits, row = _forward(loop, scheduled), -1
    for entry in scheduled:
        row += entry.outputs
        prompt = entry.sequence.token_ids[: entry.sequence.prompt_length]
        after = prompt[prompt.index(CARET) + 1 :][:4] if CARET in prompt else []
        order = "".join(chr(token + ord("!")) for token in after)
        if order == "fail":
            raise RuntimeError("the device fell off the bus")
        if order == "slow":
            time.sleep(0.05)
        if entry.samples and order.startswith("nan"):
            logits[row - len(entry.draft)] = torch.nan
        if entry.samples and prompt.count(TILDE) >= 2:
            *_, start, end = (at for at, token in enumerate(prompt) if token == TILDE)
            for ahead in range(1 + len(entry.draft)):
                script = prompt[start + 1 : end][entry.end + ahead - len(prompt) :]
                logits[row - len(entry.draft) + ahead, script[0] if script else END] += 50
    return logits


if __name__ == "__main__":
    Loop._forward = scripted_forward
    main.main()
