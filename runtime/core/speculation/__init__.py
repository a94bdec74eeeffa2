"""Speculative decoding: a proposer drafts a few tokens, and one step of the model verifies them all.

Each position's token is sampled just as it would be with no draft, from the draw that belongs to that position. A draft
is accepted for as long as it equals those tokens. So what is drafted decides how soon an answer comes, and never what
it says.
"""
