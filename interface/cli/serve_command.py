"""Reads `serve`'s command line, which may have been written for LMDeploy or vLLM."""

import logging
from collections.abc import Iterator
from typing import Any

from lmkiln.cli import lmdeploy, vllm
from lmkiln.cli.flags import CompilingCommand
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

RENAMED = lmdeploy.RENAMED | vllm.RENAMED
IGNORED = lmdeploy.IGNORED | vllm.IGNORED
REFUSED = lmdeploy.REFUSED | vllm.REFUSED
_LISTS = (
    "--api-keys",
    "--adapters",
    "--allow-origins",
    "--allow-methods",
    "--allow-headers",
    *lmdeploy.LISTS,
    *vllm.LISTS,
)


class ServeCommand(CompilingCommand):
    """Rewrites their flags as ours, and what only argparse understands: several values after one flag."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.epilog = (
            f"These flags of LMDeploy and vLLM work too: {', '.join([*RENAMED, *vllm.CONVERTED])}.\n\n"
            f"These are taken, and have no effect: {', '.join(IGNORED)}."
        )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {"--help", *(name for p in self.params if getattr(p, "is_flag", False) for name in p.opts)}
        switches |= {name for parameter in self.params for name in parameter.secondary_opts}
        switches |= {flag for flag, (count, _) in IGNORED.items() if not count}
        known = {*vllm.CONVERTED, *(name for parameter in self.params for name in parameter.opts)}
        given = list(_flags_with_their_words(args))
        models = [word for flag, words in given if flag in (None, "--model") for word in words]
        options: list[str] = []
        for flag, words in given:
            if flag is None or flag == "--model":
                continue
            ours = RENAMED.get(flag, flag)
            # If MODEL has not come yet, it is the last of a list.
            count = max(1, len(words) - (not models)) if flag in _LISTS else int(ours not in switches)
            if ours in known and len(words) < count:
                raise UsageError(f"{flag} needs a value.")
            options += _rewritten(ours, words[:count])
            models += words[count:]
        if models[:1] == ["api_server"] and len(models) > 1:
            del models[0]
        if len(models) > 1:  # one of them might be a key, so they are not shown
            raise UsageError(f"serve takes one model, but {len(models)} words belong to no flag. Put the model first.")
        return super().parse_args(ctx, [*models, *options])


def _flags_with_their_words(args: list[str]) -> Iterator[tuple[str | None, list[str]]]:
    flag: str | None = None
    words: list[str] = []
    for word in args:
        name, *value = word.split("=", 1)
        if word.startswith("--") or name in vllm.SHORT:
            yield flag, words
            flag, words = vllm.SHORT.get(name, name.replace("_", "-")), value
            if flag.startswith("--no-") and (positive := flag.replace("no-", "", 1)) in IGNORED:
                flag = positive
        else:
            words.append(word)
    yield flag, words


def _rewritten(flag: str, values: list[str]) -> list[str]:
    if flag in IGNORED:
        log.warning("%s has no effect here: %s.", flag, IGNORED[flag][1])
        return []
    if flag in REFUSED:
        defaults, advice = REFUSED[flag]
        if not values or values[0] not in defaults:
            raise UsageError(f"{flag} is not supported. {advice}")
        return []
    if flag in vllm.CONVERTED:
        return vllm.CONVERTED[flag](values[0])
    return [f"{flag}={value}" for value in values] or [flag]
