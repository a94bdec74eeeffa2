"""Finds the adapters that a load names. This module stays light, for the CLI's sake."""

import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkiln.errors import UsageError


def adapter_folders(named: Any) -> dict[str, Path]:
    """From `load`'s `adapters`, which maps each name to a folder or to an adapter on the hub."""
    if not named:
        return {}
    if not isinstance(named, Mapping) or not all(
        name and isinstance(name, str) and place and isinstance(place, str | os.PathLike)
        for name, place in named.items()
    ):
        raise UsageError(f'adapters must map names to folders, like {{"sql": "path"}}, not {named!r:.60}.')
    from lmkiln.compiler.frontend.checkpoint.hub import find_adapter

    return {name: find_adapter(os.fspath(place)).path.absolute() for name, place in named.items()}


def parse_adapters(given: Sequence[str] | None, model_names: Container[str]) -> dict[str, Path]:
    """From `--adapters`, each of which is NAME=DIR. As in LMDeploy, a lone DIR has the name `default`."""
    named: dict[str, str] = {}
    for word in given or ():
        name, equals, place = word.partition("=")
        name, place = (name, place) if equals else ("default", word)
        if not (name and place) or (not equals and len(given or ()) > 1):
            raise UsageError(f"--adapters takes NAME=DIR, not {word!r:.60}.")
        if name in named or name in model_names:
            raise UsageError(f"--adapters gives the name {name!r:.60} to a second model. Each needs its own.")
        named[name] = place
    return adapter_folders(named)
