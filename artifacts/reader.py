"""Opens an artifact. Nothing is handed out before its file has matched the manifest's checksum."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import safe_open
from torch import Tensor

from lmkiln.artifacts import records
from lmkiln.artifacts.manifest import FORMAT, FORMAT_VERSION, MANIFEST_FILE, FileEntry, Manifest
from lmkiln.artifacts.writer import WEIGHTS_FOLDER
from lmkiln.errors import CheckError, UsageError


class Artifact:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = _read_manifest(folder)

    def read(self, name: str) -> bytes:
        content = self._path(name).read_bytes()
        self._compare(name, hashlib.sha256(content).hexdigest())
        return content

    def record(self, kind: type[records.Record], name: str) -> records.Record:
        return records.decode(kind, self.read(name), str(self.folder / name))

    def tensor(self, name: str) -> Tensor:
        """A stored tensor, memory-mapped."""
        if name not in self._shard_of:
            raise CheckError(f"The artifact {self.folder} lacks the weight {name}. Compile it again.")
        tensor: Tensor = self._shard_of[name].get_tensor(name)
        return tensor

    @property
    def weight_files(self) -> dict[str, FileEntry]:
        return {name: entry for name, entry in self.manifest.files.items() if name.startswith(f"{WEIGHTS_FOLDER}/")}

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.weight_files.values())

    @functools.cached_property
    def _shard_of(self) -> dict[str, Any]:
        with ThreadPoolExecutor() as pool:
            shards = list(pool.map(self._open_shard, self.weight_files))
        return {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118 - not a dict

    def _open_shard(self, name: str) -> Any:
        path = self._path(name)
        with path.open("rb") as file:
            self._compare(name, hashlib.file_digest(file, "sha256").hexdigest())
        return safe_open(path, "pt")

    def _path(self, name: str) -> Path:
        path = self.folder / name
        if name not in self.manifest.files or not path.is_file():
            raise CheckError(f"The artifact {self.folder} lacks {name}. Copy or compile it again.")
        size, expected = path.stat().st_size, self.manifest.files[name].size
        if size != expected:
            raise CheckError(f"{path} has {size:,} bytes and should have {expected:,}. Copy or compile it again.")
        return path

    def _compare(self, name: str, sha256: str) -> None:
        if sha256 != self.manifest.files[name].sha256:
            raise CheckError(f"{self.folder / name} does not match its checksum. Copy or compile it again.")


def is_artifact(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and records.read_json(folder / MANIFEST_FILE).get("format") == FORMAT


def _read_manifest(folder: Path) -> Manifest:
    if not folder.exists():
        raise UsageError(f"{folder} does not exist.")
    if not is_artifact(folder):
        raise UsageError(f"{folder} is not an lmkiln artifact. Make one with `lmkiln compile MODEL -o DIR`.")
    path = folder / MANIFEST_FILE
    version = records.read_json(path).get("format_version")
    if version != FORMAT_VERSION:
        raise UsageError(f"{folder} has format version {version}; this lmkiln reads {FORMAT_VERSION}. Upgrade lmkiln.")
    manifest = records.decode(Manifest, path.read_bytes(), str(path))
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckError(f"{path} names {name}, which lies outside the artifact.")
    return manifest
