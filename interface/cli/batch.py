"""`lmkiln batch`."""

import contextlib
import dataclasses
import hashlib
import logging
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Context, Option

from lmkiln.adapters import parse_adapters
from lmkiln.cli import lmdeploy, terminal, vllm
from lmkiln.cli.compile import artifact_for
from lmkiln.cli.flags import ArtifactOrModel, CompilingCommand, KvBits, Target, Tp, choice, compile_flags
from lmkiln.cli.serve import serve
from lmkiln.errors import UsageError
from lmkiln.options import CompileOptions
from lmkiln.runtime.limits import checked_limits, checked_speculation
from lmkiln.version import __version__

if TYPE_CHECKING:
    from lmkiln.batching.ledger import Ledger
    from lmkiln.runtime.server.loading import Loading
    from lmkiln.runtime.server.options import ServerOptions

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _ServeFlags:
    """Those of `serve`'s flags that mean something with no clients."""

    model_name: Sequence[str] | None
    adapters: Sequence[str] | None
    speculate: str
    max_batch_size: int | None
    max_prefill_token_num: int | None
    cache_max_entry_count: float | None
    gpu_memory_utilization: float | None
    enable_prefix_caching: bool
    reasoning_parser: str | None
    tool_call_parser: str | None
    chat_template: str | None
    image_host: Sequence[str] | None
    max_tiles: int | None
    max_pixels: int | None


class BatchCommand(CompilingCommand):
    """Takes `_ServeFlags` from `serve`'s own declarations, so that their names, defaults and help cannot drift."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        lender = typer.Typer(add_completion=False)
        lender.command()(serve)
        self.params += [
            flag for flag in typer.main.get_command(lender).params if flag.name in _ServeFlags.__annotations__
        ]

    def invoke(self, ctx: Any) -> Any:
        ctx.meta[__name__] = _ServeFlags(**{name: ctx.params.pop(name) for name in _ServeFlags.__annotations__})
        return super().invoke(ctx)


def batch(
    context: Context,
    model: ArtifactOrModel,
    source: Annotated[Path, Option("--input", "-i", metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    destination: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="Results. If it has some, the run resumes.")
    ],
    target: Target = "auto",
    tp: Tp = None,
    kv_bits: KvBits = None,
    replicas: Annotated[int | None, Option(min=1, help="Copies of the model, run on Ray Data.")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A cluster that this machine is in. [default: a private Ray]")
    ] = None,
) -> None:
    """Answer a file of requests."""
    from lmkiln.batching.ledger import Ledger
    from lmkiln.runtime.text.template_override import TemplateOverride

    # All that can be wrong with the flags and the files is found before the compile and the load.
    flags: _ServeFlags = context.meta[__name__]
    options = CompileOptions.of(**compile_flags(context))
    limits = checked_limits(
        options.session_len,
        flags.max_batch_size,
        flags.max_prefill_token_num,
        flags.cache_max_entry_count,
        flags.gpu_memory_utilization,
        flags.max_tiles,
        flags.max_pixels,
    )
    template = None if flags.chat_template is None else TemplateOverride.read(flags.chat_template)
    server = _server_options(model, flags, template.stops if template else ())
    folders, speculate = parse_adapters(flags.adapters, server.model_names), checked_speculation(flags.speculate)
    server = dataclasses.replace(server, adapter_names=tuple(folders))

    from lmkiln.artifacts.reader import is_artifact
    from lmkiln.plugins.distributed.torchrun import torchrun_env
    from lmkiln.runtime.fleet.cluster import require_ray
    from lmkiln.runtime.server.loading import Loading

    if on_ray := replicas is not None or ray_address is not None:
        require_ray()
    if ranks := torchrun_env(tp):
        if on_ray:
            raise UsageError("Ray starts each replica's ranks, so run --replicas and --ray-address without torchrun.")
        tp, options = ranks.size, dataclasses.replace(options, tp=(ranks.size,))
    ledger = None
    if not (ranks and ranks.rank):  # the other ranks only lend their cards
        ledger = context.with_resource(contextlib.closing(Ledger(source, destination, server.served_names)))
    wanted = dataclasses.replace(options, session_len=None) if is_artifact(Path(model)) else options
    loading = Loading(
        artifact=artifact_for(model, wanted, folders),
        target=target,
        tp=tp,
        kv_bits=kv_bits,
        limits=limits,
        prefix_caching=flags.enable_prefix_caching,
        image_hosts=tuple(flags.image_host or ()),
        template=template,
        device=None,
        dtype=options.dtype,
        adapters=folders,
        speculate=speculate,
    )
    if ledger is None:
        with loading.loaded():  # which never returns
            return
    ledger.resume(_answerer(loading, server))
    if ledger.done:
        log.info(f"{destination} has the results of {ledger.done:,} of the {ledger.total:,} rows.")
    if on_ray and ledger.done < ledger.total:
        spool = destination.with_name(f".{destination.name}.lmkiln-rows")
        _answer_on_ray(ledger, loading, server, replicas or 1, ray_address, spool)
    elif ranks or ledger.done < ledger.total:  # the other ranks wait for this one to load
        _answer_here(ledger, loading, server)
    print(f"{ledger.done - ledger.failed:,} rows answered and {ledger.failed:,} failed, in {destination}.")


def _server_options(model: str, flags: _ServeFlags, template_stops: tuple[str, ...]) -> "ServerOptions":
    from lmkiln.runtime.server.options import Cors, ServerOptions
    from lmkiln.runtime.text.tool_formats import TOOL_PARSER_NAMES

    reasoning_parsers = dict.fromkeys((*lmdeploy.REASONING_PARSERS, *vllm.REASONING_PARSERS), True)
    return ServerOptions(
        model_names=tuple(dict.fromkeys(filter(None, flags.model_name or ()))) or (model,),
        splits_reasoning=bool(choice("--reasoning-parser", flags.reasoning_parser, reasoning_parsers)),
        tool_parser=choice("--tool-call-parser", flags.tool_call_parser, TOOL_PARSER_NAMES),
        template_stops=template_stops,
        template_variables={},
        version=__version__,
        # The rest is about clients, and there are none.
        api_keys=(),
        max_concurrent_requests=None,
        max_queued_requests=sys.maxsize,
        client_timeout=0,
        cors=Cors([], [], [], credentials=False),
        certificate=None,
        docs=False,
        log_level="WARNING",
    )


def _answerer(loading: "Loading", server: "ServerOptions") -> str:
    """The model, and the flags that change its answers. It leaves out the plan, so another machine can resume."""
    from lmkiln.artifacts.adapters import CONFIG_FILE, weight_file
    from lmkiln.artifacts.reader import Artifact
    from lmkiln.artifacts.text import TEXT_FILE, TOKENIZER_FILE
    from lmkiln.artifacts.writer import SOURCE_CONFIG_FILE

    artifact = Artifact(loading.artifact)
    names = (*sorted(artifact.weight_files), SOURCE_CONFIG_FILE, TEXT_FILE, TOKENIZER_FILE)
    files = [artifact.manifest.files[name].sha256 for name in names if name in artifact.manifest.files]
    for name, folder in sorted(loading.adapters.items()):
        held = (path.read_bytes() for path in (folder / CONFIG_FILE, weight_file(folder)))
        files += [name, *(hashlib.sha256(content).hexdigest() for content in held)]
    compiled = artifact.manifest.dimensions.context
    context = min(loading.limits.context or compiled, compiled)
    images = loading.limits.tiles, loading.limits.pixels
    settings = loading.kv_bits or 16, images, loading.template, server.splits_reasoning, server.tool_parser
    return ascii((files, context, settings))


def _answer_here(ledger: "Ledger", loading: "Loading", server: "ServerOptions") -> None:
    from lmkiln.batching.server import LocalServer, answer_all

    with loading.loaded() as (model, maker), terminal.progress_bar() as report:
        ledger.complete(partial(answer_all, LocalServer(model, maker, server)), partial(report, "Answering"))


def _answer_on_ray(
    ledger: "Ledger", loading: "Loading", server: "ServerOptions", replicas: int, address: str | None, spool: Path
) -> None:
    from lmkiln.runtime.fleet.cluster import ray_cluster

    with ray_cluster(address), terminal.progress_bar() as report:
        # Only now, since Ray reads its settings as it is imported.
        from lmkiln.batching.replicas import answer_on_replicas

        answer_all = partial(answer_on_replicas, loading, server, replicas, address is not None, spool)
        ledger.complete(answer_all, partial(report, "Answering"))
