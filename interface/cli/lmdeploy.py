"""What LMDeploy's commands, and the flags of its `serve api_server`, mean here."""

from collections.abc import Callable

from lmkiln.cli.flags import choice
from lmkiln.errors import UsageError
from lmkiln.options import CompileOptions

COMMANDS = {
    "lite": "`lmkiln compile MODEL --work-dir DIR`, with --w-bits 4 for auto_awq or 8 for smooth_quant",
    "convert": "`lmkiln compile MODEL -o DIR`, which takes --tp too",
    "chat": "`lmkiln run MODEL`",
}
RENAMED = {"--allowed-media-domains": "--image-host", "--language-model-only": "--text-only"}
LISTS = ("--allowed-media-domains", "--cudagraph-capture-batch-sizes")  # these take several values
# How many values each takes, and why it has no effect.
IGNORED = {
    "--backend": (1, "there is one runtime, and --target chooses its plan"),
    "--eager-mode": (0, "steps replay CUDA graphs wherever a plan has them"),
    "--cudagraph-capture-batch-sizes": (1, "every shape of step is captured"),
    "--piecewise-cudagraph-max-tokens": (1, "every shape of step is captured"),
    "--async": (1, "on a GPU, steps always overlap their scheduling"),
    "--kernel-block-size": (1, "a plan's page size is compiled in"),
    "--cache-block-seq-len": (1, "a plan's page size is compiled in"),
    "--num-tokens-per-iter": (1, "--max-prefill-token-num sets a step's size"),
    "--max-prefill-iters": (1, "--max-prefill-token-num sets a step's size"),
    "--vision-max-batch-size": (1, "the images of a step are batched together"),
    "--max-log-len": (1, "prompts are never logged"),
    "--communicator": (1, "ranks use the device's own collectives"),
    "--distributed-executor-backend": (1, "lmkiln or torchrun starts the ranks"),
    "--enable-microbatch": (0, "there is no expert parallelism"),
    "--enable-eplb": (0, "there is no expert parallelism"),
    "--enable-metrics": (0, "/metrics is always served"),
    "--disable-metrics": (0, "/metrics is always served"),
    "--enable-abort-handling": (0, "a request ends when its client disconnects"),
    "--download-dir": (1, "HF_HOME says where downloads go"),
    "--trust-remote-code": (0, "a checkpoint's code is never run"),
}
# Ignoring these would change what is served. Each is taken only at the values that change nothing.
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "--proxy-url": ((), "Add this server to the proxy yourself."),
    "--rope-scaling-factor": (("0", "0.0"), "Set rope_scaling with --hf-overrides."),
    "--generation-config": (("auto",), "Send the settings with each request."),
    "--dp-rank": (("0",), "Start one server for each replica."),
    "--ep": (("1",), "Use --tp."),
    "--cp": (("1",), "Use --tp."),
    "--nnodes": (("1",), "Start the ranks with torchrun."),
    "--node-rank": (("0",), "Start the ranks with torchrun."),
    "--role": (("Hybrid",), "One server both prefills and decodes."),
    "--num-gpu-blocks": (("0",), "Use --cache-max-entry-count."),
    "--logprobs-mode": (("raw_logprobs",), "A request that asks for logprobs gets the model's own."),
    "--speculative-algorithm": ((), "Use --speculate, and compile with --draft for a draft model."),
    "--allow-terminate-by-client": ((), "Send SIGTERM."),
}
REASONING_PARSERS = ("default", "deepseek-r1", "deepseek-v3", "qwen-qwq", "intern-s1")

_KV_BITS = {"0": 16, "none": 16, "8": 8, "int8": 8, "4": 4, "int4": 4}
_DEVICE_TARGETS = {"cuda": ("auto", "cuda", "tensorrt", "onnx"), "ascend": ("ascend",), "cpu": ("onnx",)}
_MODEL_FORMATS = ("hf", "awq", "gptq", "fp8", "compressed-tensors")


def kv_bits_for(quant_policy: str | None, kv_bits: int | None) -> int | None:
    if quant_policy is None:
        return kv_bits
    bits: int = choice("--quant-policy", quant_policy, _KV_BITS)
    if kv_bits not in (None, bits):
        raise UsageError(f"--quant-policy {quant_policy} means --kv-bits {bits}, not {kv_bits}.")
    return bits


def target_for(device: str | None, target: str) -> str:
    if device is None:
        return target
    targets: tuple[str, ...] = choice("--device", device, _DEVICE_TARGETS)
    if target not in ("auto", *targets):
        raise UsageError(f"--target {target} does not run on --device {device}.")
    return targets[0] if target == "auto" else target


def check_model_format(model_format: str, model: str, options: CompileOptions) -> None:
    """Compares `--model-format` with an artifact's manifest, or with a checkpoint's config before it is compiled.

    `hf` stands for any other format.
    """
    from lmkiln.artifacts.hub import find_artifact
    from lmkiln.artifacts.reader import Artifact

    choice("--model-format", model_format, dict.fromkeys(_MODEL_FORMATS))
    if folder := find_artifact(model, options.revision):
        settings = Artifact(folder).manifest.settings
        imported, quant = settings.get("imported_method"), settings["quant"]
    else:
        from lmkiln.source import SourceModel

        source = SourceModel.open(model, options.revision, options.session_len, options.text_only, options.hf_overrides)
        imported, quant = source.config.quantisation and source.config.quantisation.method, options.quant
    actual = imported if imported in _MODEL_FORMATS else "hf"
    if model_format != actual and (imported or model_format != quant):
        raise UsageError(f"--model-format is {model_format}, but the model is {actual}. Drop the flag.")


def pointer(command: str) -> Callable[[], None]:
    """A command that says what takes the place of LMDeploy's."""

    def point() -> None:
        raise UsageError(f"`{command}` is LMDeploy's command. Here it is {COMMANDS[command]}.")

    return point
