"""Records what a release promises to keep: its public surface, and artifacts that it compiled.

Run it once at a release, from that commit's checkout: `python -m tests.data.record_release tests/data/NAME`.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import lmkiln

COMMANDS = ("compile", "run", "serve", "verify", "bench", "inspect", "doctor")
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_CALIBRATION = {"calib_samples": 4, "calib_seqlen": 128}


def python_surface():
    """Each public name, with its parameters, fields and methods."""

    def parameters(function):
        return [
            f"{each.name}:{each.kind.name}={each.default!r}" for each in inspect.signature(function).parameters.values()
        ]

    surface = {name: [] for name in lmkiln.__all__}
    surface |= {name: parameters(getattr(lmkiln, name)) for name in ("compile", "load")}
    surface["Completion"] = [field.name for field in dataclasses.fields(lmkiln.Completion)]
    methods = [name for name in vars(lmkiln.Engine) if not name.startswith("_") or name in ("__enter__", "__exit__")]
    return surface | {f"Engine.{name}": parameters(getattr(lmkiln.Engine, name)) for name in methods}


def flags_in(help_text):
    unwrapped = re.sub(r"-\n +", "-", help_text)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", unwrapped)))


def http_surface(openapi):
    """Each route, and the fields of each request body."""
    routes = [f"{method.upper()} {path}" for path, methods in openapi["paths"].items() for method in methods]
    schemas = openapi["components"]["schemas"]
    bodies = {
        path: sorted(
            schemas[operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]][
                "properties"
            ]
        )
        for path, methods in openapi["paths"].items()
        for operation in methods.values()
        if "requestBody" in operation
    }
    return {"routes": sorted(routes), **bodies}


def _help(command):
    return subprocess.run(
        [sys.executable, "-m", "lmkiln", command, "--help"], capture_output=True, text=True, check=True
    ).stdout


def _compile_all(work):
    from tests.support import checkpoints, models
    from tests.support.vision import models as vision_models

    both = {"target": ["onnx", "cuda"], "arch": "sm_90", "kv_bits": 16}
    everywhere = both | {"target": ["onnx", "cuda", "ascend"]}
    qwen3, llama = (models.make_model(work / family, family, **_TINY, head_dim=32) for family in ("qwen3", "llama"))
    gptq = checkpoints.make_quantised(work / "mistral", "gptq_act_order", "mistral")
    return [
        lmkiln.compile(qwen3, work / "awq", quant="awq", tp=[1, 2], **_CALIBRATION, **everywhere),
        lmkiln.compile(llama, work / "w8a8", quant="smoothquant", **_CALIBRATION, **both | {"kv_bits": [16, 8]}),
        lmkiln.compile(gptq, work / "gptq", target="onnx", tp=[1, 2], kv_bits=[16, 4]),
        lmkiln.compile(vision_models.make_chat(work / "chat", scheme="awq"), work / "internvl", **everywhere),
    ]


def main(folder):
    from tests.support.server.running import serving

    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work, tarfile.open(folder / "artifacts.tar.xz", "w:xz", preset=9) as archive:
        artifacts = _compile_all(Path(work))
        for artifact in artifacts:
            archive.add(artifact, artifact.name)
        with serving(artifacts[0], "--target", "onnx") as server:
            http = http_surface(json.loads(server.ask("/openapi.json")[1]))
    surface = {"python": python_surface(), "flags": {each: flags_in(_help(each)) for each in COMMANDS}, "http": http}
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
