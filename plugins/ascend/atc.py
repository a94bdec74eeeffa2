"""Runs CANN's graph compiler, which turns an `.air` graph into an `.om` model for one chip and one kind of host."""

import hashlib
import logging
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from lmkiln.artifacts.cache import read_cached, write_cached
from lmkiln.errors import CheckError, UsageError
from lmkiln.plugins.ascend.chips import SET_UP_CANN

log = logging.getLogger(__name__)

_REPORTED_CHARACTERS = 2000
_DIGEST_BYTES = hashlib.sha256().digest_size


def graph_file(graph: str) -> str:
    return f"{graph}.air"


def model_file(graph: str) -> str:
    """The name of a graph's `.om` model. It names the host too, since a model of dynamic shapes holds host code."""
    return f"{graph}_linux_{platform.machine()}.om"


def command(graph: str, chip: str) -> list[str]:
    """atc's command line, to be run in the graph's folder.

    By default atc would take every input for NCHW, and lower float32 nodes, the rotary angles among them, to float16.
    """
    files = [f"--model={graph_file(graph)}", f"--output={graph}"]
    return ["atc", "--framework=1", *files, f"--soc_version={chip}", "--input_format=ND", "--precision_mode_v2=origin"]


def installed() -> Path | None:
    found = shutil.which("atc")
    return Path(found).resolve() if found else None


def build(graph: str, content: bytes, chip: str) -> bytes:
    """The model, from the user's cache if this installation of CANN has built it before."""
    if (program := installed()) is None:
        raise UsageError(f"The graph {graph} has yet to be built for {chip}, and `atc` is not on PATH. {SET_UP_CANN}.")
    maker = (str(program), program.stat().st_mtime_ns, model_file(graph), command(graph, chip))
    entry = f"ascend/{hashlib.sha256(repr(maker).encode() + content).hexdigest()}"
    cached = read_cached(entry)
    digest, model = cached[:_DIGEST_BYTES], cached[_DIGEST_BYTES:]
    if hashlib.sha256(model).digest() != digest:
        log.warning("Building the graph %s for %s with atc. This is done once, and can take minutes.", graph, chip)
        model = _run(graph, content, chip)
        write_cached(entry, hashlib.sha256(model).digest() + model)
    return model


def _run(graph: str, content: bytes, chip: str) -> bytes:
    arguments = command(graph, chip)
    try:
        with tempfile.TemporaryDirectory(prefix="lmkiln-atc-") as folder:  # atc litters its working folder
            Path(folder, graph_file(graph)).write_bytes(content)
            result = subprocess.run(
                arguments, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
            models = list(Path(folder).glob(f"{graph}*.om"))  # whether it adds the host to the name is its choice
            if result.returncode == 0 and len(models) == 1:
                return models[0].read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot run atc: {error}.") from error
    report = (result.stdout + result.stderr).strip()[-_REPORTED_CHARACTERS:]
    raise CheckError(f"`{' '.join(arguments)}` made no model (exit status {result.returncode}):\n{report}")
