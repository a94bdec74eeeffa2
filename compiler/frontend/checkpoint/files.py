"""Which of a model folder's files hold the weights, and whether a file is really there."""

import fnmatch
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lmkiln.artifacts.serde import read_json
from lmkiln.errors import UsageError

# In order of preference. Each may instead be sharded, under an index. AutoGPTQ names its file after its settings.
_WEIGHT_PATTERNS = ("model.safetensors", "pytorch_model.bin", "*bit*.safetensors", "*bit*.bin")
INDEX_SUFFIX = ".index.json"


def is_present(path: Path) -> bool:
    """Whether the file is there. A broken link counts, so that it is reported and not taken for an optional file."""
    return path.is_symlink() or path.exists()


def require_content(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UsageError(
            f"{path} is a link to {path.readlink()}, which does not exist. Copy such folders with `cp -L`."
        )
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. CRLF becomes LF."""
    require_content(path)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text.") from error


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file that a model may do without."""
    if not is_present(path):
        return {}
    require_content(path)
    return read_json(path)


def weight_files(folder: Path) -> list[Path]:
    paths = [folder / name for name in weight_names(folder, [path.name for path in folder.iterdir()], str(folder))]
    if missing := [path.name for path in paths if not is_present(path)]:
        raise UsageError(f"{folder} lacks the shard {', '.join(missing)}, which its index lists.")
    return paths


def weight_names(folder: Path, files: Collection[str], model: str) -> list[str]:
    """The weight files among a model's `files`. Only the index, if there is one, need be in `folder` yet."""
    for pattern in _WEIGHT_PATTERNS:
        whole, indexes = fnmatch.filter(files, pattern), fnmatch.filter(files, pattern + INDEX_SUFFIX)
        if len(whole) == 1:
            return whole
        if len(indexes) == 1:
            return _shard_names(folder / indexes[0])
        if whole:
            raise UsageError(f"{model} holds several sets of weights ({', '.join(sorted(whole))}). Keep one.")
    raise UsageError(f"{model} has neither {' nor '.join(_WEIGHT_PATTERNS[:2])}, nor an index of their shards.")


def _shard_names(index: Path) -> list[str]:
    weight_map = read_settings(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UsageError(f"{index} has no weight_map.")
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise UsageError(f"{index} lists {outside[0]}, which is outside the model's folder.")
    return names
