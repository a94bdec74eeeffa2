"""Writes an artifact's files, noting each one's checksum for the manifest."""

import contextlib
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lmkiln.artifacts import serde
from lmkiln.artifacts.atomic import sync
from lmkiln.artifacts.checksums import CHECKSUMS_FILE, chunk_digests, digest_of
from lmkiln.artifacts.manifest import MANIFEST_FILE, FileEntry, Manifest
from lmkiln.artifacts.prefetch import prefetched, torch_threads
from lmkiln.errors import CheckError

GRAPH_FILE = "graph.onnx"
TOWER_GRAPH_FILE = "vision.onnx"  # beside the decoder's, because both name the shards by relative path
DRAFT_GRAPH_FILE = "draft.onnx"  # a smaller model, or the checkpoint's MTP layer
SOURCE_CONFIG_FILE = "source_config.json"  # the decoder's config.json, for an export
WEIGHTS_FOLDER = "weights"
SHARD_BYTES = 1 << 30

_COPIED_BYTES = 1 << 24  # at a time
_PREFETCHED_TENSORS = 3  # for each shard that is being written

_SAFETENSORS_TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class PendingTensor:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Location:
    file: str
    offset: int


class ArtifactWriter:
    """Fills a staging folder with an artifact's files. `finish` writes the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, FileEntry] = {}
        self._checksums: dict[str, Tensor] = {}  # of each shard's header, and of each tensor's chunks
        self._disk = ThreadPoolExecutor(1)  # syncs the shards while the compile goes on
        self._syncs: list[Future[None]] = []

    def add(self, name: str, content: bytes) -> None:
        self._write(name, [content])

    def adopt(self, name: str, original: Path, entry: FileEntry, may_link: bool) -> None:
        """Takes over another artifact's file: as a hard link where that is allowed and possible, or else as a copy."""
        if may_link:
            with contextlib.suppress(OSError):
                os.link(original.resolve(), self._cleared(name))
                self.files[name] = entry
                return
        with original.open("rb") as file:
            self._write(name, iter(lambda: file.read(_COPIED_BYTES), b""))
        if self.files[name] != entry:
            raise CheckError(f"{original} changed while it was being copied.")

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def holds(self, name: str, content: bytes) -> bool:
        return name in self.files and self.files[name].sha256 == hashlib.sha256(content).hexdigest()

    def add_weights(self, tensors: Sequence[PendingTensor], stem: str = "", threads: int = 1) -> dict[str, Location]:
        """Writes safetensors shards, `threads` of them at a time, since one thread must hash the whole of each."""
        shards = list(_split_into_shards(tensors))
        files = [f"{WEIGHTS_FOLDER}/{stem}{index:05}.safetensors" for index in range(len(shards))]
        with torch_threads(threads) as pool:
            written = list(pool.map(self._write_shard, files, shards))
        self.add(CHECKSUMS_FILE, safetensors.torch.save(self._checksums))
        return {name: location for locations in written for name, location in locations.items()}

    def finish(self, manifest: Manifest) -> None:
        self._disk.shutdown()
        for synced in self._syncs:
            synced.result()  # the system reports a failed write only once, so a later sync would miss it
        self._cleared(MANIFEST_FILE).write_bytes(serde.encode(manifest, indent=2))

    def _write_shard(self, file: str, shard: list[PendingTensor]) -> dict[str, Location]:
        """Streams the tensors. The library's own writer needs a whole shard in memory."""
        shard.sort(key=lambda tensor: -tensor.dtype.itemsize)  # keeps every tensor aligned
        offsets = [0, *itertools.accumulate(tensor.size for tensor in shard)]
        header = _safetensors_header(shard, offsets)
        self._checksums[file] = digest_of(header)
        self._write(file, itertools.chain([header], prefetched(self._bytes_of, shard, _PREFETCHED_TENSORS)))
        self._syncs.append(self._disk.submit(sync, self.folder / file))
        return {tensor.name: Location(file, len(header) + offsets[i]) for i, tensor in enumerate(shard)}

    def _bytes_of(self, pending: PendingTensor) -> memoryview:
        tensor = pending.load().cpu().contiguous()
        assert (tensor.dtype, tuple(tensor.shape)) == (pending.dtype, pending.shape), pending.name
        self._checksums[pending.name] = chunk_digests(tensor)
        return tensor.flatten().view(torch.uint8).numpy().data

    def _cleared(self, name: str) -> Path:
        """The path, with no file there.

        Writing in place could change the artifact that is being replaced, through a link.
        """
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    def _write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        digest = hashlib.sha256()
        with self._cleared(name).open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            self.files[name] = FileEntry(file.tell(), digest.hexdigest())


def _split_into_shards(tensors: Sequence[PendingTensor]) -> Iterator[list[PendingTensor]]:
    shard: list[PendingTensor] = []
    size = 0
    for tensor in tensors:
        if shard and size + tensor.size > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += tensor.size
    yield shard


def _safetensors_header(shard: list[PendingTensor], offsets: list[int]) -> bytes:
    entries = {
        tensor.name: {"dtype": _SAFETENSORS_TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        for tensor, span in zip(shard, itertools.pairwise(offsets), strict=True)
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
