"""Where `lmkiln run MODEL` keeps what it compiles."""

import hashlib
from pathlib import Path

from lmkiln import __version__
from lmkiln.artifacts.cache import cache_root
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder, find_model
from lmkiln.options import CompileOptions
from lmkiln.plugins.cuda.architectures import local_gpu


def cache_folder(model: str, options: CompileOptions) -> Path:
    """A folder whose name changes with anything that would change the artifact."""
    source = find_model(model, options.revision)
    identity = repr((__version__, _stamps(source, options), options, local_gpu()))
    return Path(cache_root(), f"{source.name.replace('/', '--')}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}")


def _stamps(source: ModelFolder, options: CompileOptions) -> object:
    """Changes with any file that a compile reads."""
    files = [] if source.revision else sorted(path for path in source.path.iterdir() if path.is_file())
    if options.calib and options.calib.exists():
        files.append(options.calib)
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return source.name, source.revision, stamps
