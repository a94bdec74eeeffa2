"""Files from the Hugging Face hub, and artifacts that are kept there."""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from lmkiln.artifacts.manifest import MANIFEST_FILE
from lmkiln.artifacts.reader import Artifact, is_artifact
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

_CONFIG_FILE = "config.json"
_REPOSITORY = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>.+))?", re.ASCII)


def locate_artifact(given: str) -> Path:
    """A folder as it is, or the local copy of `owner/name[@revision]`."""
    if (found := find_artifact(given)) is None and _repository(given):
        raise UsageError(f"{given} is not an lmkiln artifact. Make one with `lmkiln compile {given} -o DIR`.")
    return found or Path(given).expanduser()


def find_artifact(given: str, revision: str | None = None) -> Path | None:
    """The folder of an artifact, local or on the hub, or None for anything else.

    A repository with a config.json counts as a model, so naming a model never runs code from it.
    """
    if (repository := _repository(given)) is None:
        folder = Path(given).expanduser()
        if revision is not None and folder.is_dir():
            raise UsageError(f"{given} is a folder, and only a model on the hub has a --revision.")
        return folder if is_artifact(folder) else None

    name = repository["name"]
    snapshot = download_small(name, [_CONFIG_FILE, MANIFEST_FILE], revision or repository["revision"])
    if (snapshot / _CONFIG_FILE).exists() or not is_artifact(snapshot):
        return None
    log.info("Using the artifact %s@%s.", name, snapshot.name)
    sizes = {file: entry.size for file, entry in Artifact(snapshot).manifest.files.items()}
    complete(snapshot, name, sizes)
    return snapshot


def download_small(name: str, patterns: list[str], revision: str | None) -> Path:
    """Downloads the small files, and returns the snapshot's folder, which is named for its commit."""
    with _no_progress_bars():
        return _download(name, patterns, revision)


def complete(snapshot: Path, name: str, sizes: Mapping[str, int]) -> None:
    """Fetches those of the files that the snapshot lacks, if the disk has room for them."""
    missing = [file for file in sizes if not (snapshot / file).exists()]
    if (needed := sum(map(sizes.__getitem__, missing))) > (free := shutil.disk_usage(snapshot).free):
        raise UsageError(
            f"The weights of {name} take {needed / 1e9:.1f} GB, and the disk of the hub's cache has "
            f"{free / 1e9:.1f} GB free. Make room, or set HF_HOME to a folder on a larger disk."
        )
    if missing:
        _download(name, missing, snapshot.name)


@contextlib.contextmanager
def hub_failures(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError as error:
        if "://" in name:
            raise UsageError(f"{name} is a URL. Name a model on the hub as owner/name.") from error
        raise UsageError(f"The folder {name} does not exist.") from error
    except hub_errors.GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise UsageError(
            f"{name} is neither a folder nor a model that the hub shows to you. For a private one, run `hf auth login`."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise UsageError(f"{name} has no branch, tag or commit {revision}.") from error
    except Exception as error:  # the client lets those of its HTTP library through, and has changed that library
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"{name} is not a folder, and could not be fetched from the hub: {reason}") from error


def _repository(given: str) -> re.Match[str] | None:
    """Parses a name on the hub. So that a mistyped path is not sent there, `owner` must be no local folder."""
    match = _REPOSITORY.fullmatch(given)
    return match if match and not Path(match["owner"]).exists() else None


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    with hub_failures(name, revision):
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = not hub_utils.are_progress_bars_disabled()
    if shown:
        hub_utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            hub_utils.enable_progress_bars()
