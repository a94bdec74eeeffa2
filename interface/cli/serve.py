"""`lmkiln serve`."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from lmkiln.adapters import parse_adapters
from lmkiln.cli import lmdeploy, vllm
from lmkiln.cli.compile import artifact_for
from lmkiln.cli.flags import ArtifactOrModel, KvBits, Speculate, Target, Tp, choice, compile_flags
from lmkiln.cli.terminal import debugging
from lmkiln.errors import UsageError
from lmkiln.options import CompileOptions
from lmkiln.runtime.fleet.scale import Scale
from lmkiln.runtime.limits import CACHE_SHARE, checked_limits, checked_speculation
from lmkiln.runtime.server.logs import LOG_FORMATS, write_logs_as
from lmkiln.version import __version__

if TYPE_CHECKING:
    from lmkiln.runtime.server.loading import Loading
    from lmkiln.runtime.server.options import ServerOptions

log = logging.getLogger(__name__)

KEYS_VARIABLE = "LMKILN_API_KEYS"
BUILDER = "lmkiln.builder"  # in a context's `meta`: a function that takes the fleet's settings, instead of serving
OF_THE_PORT = ("host", "port", "ray_address", "client_timeout", "ssl", "ssl_certfile", "ssl_keyfile")
_REASONING_PARSERS = dict.fromkeys((*lmdeploy.REASONING_PARSERS, *vllm.REASONING_PARSERS), True)
_LOG_LEVELS = {name: name for name in ("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL", "FATAL")} | {
    "NOTSET": "DEBUG",
    "TRACE": "DEBUG",
}
_Words = list[str] | None


def serve(
    context: Context,
    model: ArtifactOrModel,
    host: Annotated[str, Option("--host", "--server-name", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", "--server-port", min=0, max=65535, help="0 takes a free one.")] = 8000,
    model_name: Annotated[
        _Words, Option(help="What requests call the model. Repeats. [default: MODEL as given]")
    ] = None,
    api_keys: Annotated[_Words, Option(help=f"Bearer tokens, one or more. [default: ${KEYS_VARIABLE}]")] = None,
    target: Target = "auto",
    tp: Tp = None,
    kv_bits: KvBits = None,
    adapters: Annotated[
        _Words, Option(metavar="NAME=DIR", help="LoRA adapters, which a request picks by its model.")
    ] = None,
    speculate: Speculate = "auto",
    replicas: Annotated[
        int | None, Option(min=1, help="Copies of the model, run on Ray behind one port. SIGHUP rolls out MODEL anew.")
    ] = None,
    max_replicas: Annotated[int | None, Option(min=1, help="Lets Ray add replicas under load, up to this.")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A cluster that this machine is in. [default: a private Ray]")
    ] = None,
    quant_policy: Annotated[str | None, Option(metavar="0|8|4", help="--kv-bits 16, 8 or 4.")] = None,
    device: Annotated[str | None, Option(metavar="cuda|ascend|cpu", help="Refuse to run on any other.")] = None,
    model_format: Annotated[str | None, Option(help="hf, awq, gptq, fp8 or compressed-tensors; only checked.")] = None,
    max_batch_size: Annotated[int | None, Option(min=1, help="Sequences in a step. [default: the plan's]")] = None,
    max_prefill_token_num: Annotated[
        int | None, Option(min=1, help="Prompt tokens in a step. [default: the plan's, or 128 on a CPU]")
    ] = None,
    cache_max_entry_count: Annotated[
        float | None, Option(help=f"The KV cache's share of memory after the weights. [default: {CACHE_SHARE}]")
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of a device's whole memory for the weights and the cache together.")
    ] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the pages of prompts that begin alike.")] = True,
    max_concurrent_requests: Annotated[int | None, Option(min=1, help="More than this many wait.")] = None,
    max_queued_requests: Annotated[int, Option(min=1, help="Running or waiting. More get 429.")] = 1024,
    client_timeout: Annotated[float, Option(min=0.5, help="Seconds that a client may stall, sending or reading.")] = 30,
    reasoning_parser: Annotated[str | None, Option(help="Any, such as qwen3, splits thinking from answers.")] = None,
    tool_call_parser: Annotated[str | None, Option(help="Such as hermes. [default: the template's]")] = None,
    chat_template: Annotated[str | None, Option(help="Jinja or LMDeploy's JSON, or a file of either.")] = None,
    default_chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="The template's variables, where a request does not set them.")
    ] = "{}",
    image_host: Annotated[_Words, Option(help="A host that images may be fetched from. Repeats.")] = None,
    max_tiles: Annotated[int | None, Option(min=1, help="In one image's grid. [default: the model's]")] = None,
    max_pixels: Annotated[int | None, Option(min=1, help="In one image, once it is resized.")] = None,
    log_level: Annotated[str, Option(help="DEBUG, INFO (a line for each request), WARNING or ERROR.")] = "INFO",
    log_format: Annotated[str, Option(metavar="text|json", help="Of the log, which goes to stderr.")] = "text",
    allow_origins: Annotated[_Words, Option(help="Web pages that may call it. [default: none]")] = None,
    allow_methods: Annotated[_Words, Option(help="For those pages. [default: *]")] = None,
    allow_headers: Annotated[_Words, Option(help="For those pages. [default: *]")] = None,
    allow_credentials: Annotated[bool, Option("--allow-credentials", help="For those pages.")] = False,
    ssl: Annotated[bool, Option("--ssl", help="HTTPS, from $SSL_CERTFILE and $SSL_KEYFILE.")] = False,
    ssl_certfile: Annotated[str | None, Option(metavar="FILE", help="HTTPS, with this certificate.")] = None,
    ssl_keyfile: Annotated[str | None, Option(metavar="FILE", help="Its key. [default: in the same file]")] = None,
    disable_fastapi_docs: Annotated[bool, Option("--disable-fastapi-docs", help="No /docs or /openapi.json.")] = False,
) -> Any:
    """Serve OpenAI's and Anthropic's APIs."""
    from lmkiln.runtime.server.loading import Loading
    from lmkiln.runtime.server.options import Cors, ServerOptions
    from lmkiln.runtime.text.template_override import TemplateOverride
    from lmkiln.runtime.text.tool_formats import TOOL_PARSER_NAMES

    if choice("--log-format", log_format, {name: name for name in LOG_FORMATS}) == "json":
        write_logs_as(log_format, "DEBUG" if debugging() else "INFO")
    # All that can be wrong with the flags is found before the compile and the load.
    options = CompileOptions.of(**compile_flags(context))
    limits = checked_limits(
        options.session_len,
        max_batch_size,
        max_prefill_token_num,
        cache_max_entry_count,
        gpu_memory_utilization,
        max_tiles,
        max_pixels,
    )
    if (allow_methods or allow_headers or allow_credentials) and not allow_origins:
        log.warning("--allow-methods, --allow-headers and --allow-credentials have no effect without --allow-origins.")
    target, kv_bits = lmdeploy.target_for(device, target), lmdeploy.kv_bits_for(quant_policy, kv_bits)
    template = None if chat_template is None else TemplateOverride.read(chat_template)
    names = tuple(dict.fromkeys(filter(None, model_name or ()))) or (model,)
    folders, speculate = parse_adapters(adapters, names), checked_speculation(speculate)
    server = ServerOptions(
        model_names=names,
        adapter_names=tuple(folders),
        api_keys=_keys(api_keys),
        max_concurrent_requests=max_concurrent_requests,
        max_queued_requests=max_queued_requests,
        client_timeout=client_timeout,
        splits_reasoning=bool(choice("--reasoning-parser", reasoning_parser, _REASONING_PARSERS)),
        tool_parser=choice("--tool-call-parser", tool_call_parser, TOOL_PARSER_NAMES),
        template_stops=template.stops if template else (),
        template_variables=_template_variables(default_chat_template_kwargs),
        cors=Cors(allow_origins or [], allow_methods or ["*"], allow_headers or ["*"], allow_credentials),
        certificate=_certificate(ssl_certfile, ssl_keyfile) if ssl or ssl_certfile or ssl_keyfile else None,
        docs=not disable_fastapi_docs,
        log_level=choice("--log-level", "DEBUG" if debugging() else log_level.upper(), _LOG_LEVELS),
        log_format=log_format,
        version=__version__,
    )

    from lmkiln.artifacts.reader import is_artifact
    from lmkiln.plugins.distributed.torchrun import torchrun_env

    if ranks := torchrun_env(tp):
        tp = ranks.size

    def find() -> Loading:
        wanted = dataclasses.replace(
            options, tp=(tp,) if tp else (), target=(target,), kv_bits=(kv_bits,) if kv_bits else ()
        )
        if is_artifact(Path(model)):  # these two can be checked against one
            wanted = dataclasses.replace(wanted, session_len=None, dtype="auto")
        if model_format is not None:
            lmdeploy.check_model_format(model_format, model, wanted)
        return Loading(
            artifact=artifact_for(model, wanted, folders),
            target=target,
            tp=tp,
            kv_bits=kv_bits,
            limits=limits,
            prefix_caching=enable_prefix_caching,
            image_hosts=tuple(image_host or ()),
            template=template,
            device=device,
            dtype=options.dtype,
            adapters=folders,
            speculate=speculate,
        )

    scale = Scale(replicas or 1, max_replicas)
    if build := context.meta.get(BUILDER):
        return build(find(), scale, server)
    if not (replicas or max_replicas or ray_address is not None):
        return _serve_alone(find, not ranks or ranks.rank == 0, host, port, server)
    if ranks:
        raise UsageError("Ray starts each replica's ranks, so run --replicas and --ray-address without torchrun.")
    return _serve_fleet(find, scale, ray_address, host, port, server)


def _serve_alone(find: Callable[[], "Loading"], is_first: bool, host: str, port: int, server: "ServerOptions") -> None:
    from lmkiln.runtime.server import launch

    with launch.HttpProcess(host, port) if is_first else contextlib.nullcontext() as front, find().loaded() as parts:
        assert front is not None  # the other ranks never get here
        logging.getLogger("lmkiln").setLevel(server.log_level)  # only now, so that what was said of the flags is seen
        launch.serve(*parts, front, server)


def _serve_fleet(
    find: Callable[[], "Loading"], scale: Scale, address: str | None, host: str, port: int, server: "ServerOptions"
) -> None:
    from lmkiln.runtime.fleet.cluster import require_ray
    from lmkiln.runtime.server.listener import bind

    require_ray()
    from lmkiln.runtime.fleet import launch

    with bind(host, port) as listener:
        launch.serve(find, scale, address, listener, server)


def _keys(given: list[str] | None) -> tuple[str, ...]:
    if not given and KEYS_VARIABLE not in os.environ:
        return ()
    keys = " ".join(given or [os.environ[KEYS_VARIABLE]]).replace(",", " ").split()
    if not keys:  # most likely a shell variable that was never set, and it must not leave the server open
        raise UsageError(f"{'--api-keys' if given else KEYS_VARIABLE} is empty. Give a key, or leave it out.")
    return tuple(keys)


def _template_variables(given: str) -> dict[str, Any]:
    try:
        variables = json.loads(given)
    except ValueError as error:
        raise UsageError(f"--default-chat-template-kwargs is not valid JSON: {error}.") from error
    if not isinstance(variables, dict):
        raise UsageError('--default-chat-template-kwargs must be an object, like {"enable_thinking": false}.')
    return variables


def _certificate(certificate: str | None, key: str | None) -> tuple[str, str]:
    import ssl

    certificate = certificate or os.environ.get("SSL_CERTFILE", "")
    files = certificate, key or os.environ.get("SSL_KEYFILE", certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*files, password="")
    except OSError as error:
        raise UsageError(
            "HTTPS needs a certificate in --ssl-certfile or $SSL_CERTFILE, and its key in --ssl-keyfile or "
            f"$SSL_KEYFILE: {error}."
        ) from error
    return files
