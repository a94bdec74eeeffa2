"""What `logprobs` gives for a token. It stands apart from the code that needs torch, for the HTTP process's sake."""

from typing import NamedTuple


class TokenScore(NamedTuple):
    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # by token id, the likeliest first
