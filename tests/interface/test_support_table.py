"""The README's table of families against targets and formats, held to what a compile takes and refuses."""

import json
import re
from pathlib import Path

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.frontend.models.families import FAMILIES
from lmkiln.compiler.frontend.models.multimodal import MULTIMODAL_TYPES
from lmkiln.options import QUANTISATIONS, CompileOptions
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.pipeline.lowering import check_plans
from lmkiln.pipeline.quantise import Quantisation
from lmkiln.source import SourceModel
from tests.support import models

CPU = torch.device("cpu")
KEYS = {
    "`cuda`": PlanKey("cuda", "sm_86", 1, "float16", 16),
    "`tensorrt`": PlanKey("tensorrt", "sm_86", 1, "float16", 16),
    "`--no-plugins`": PlanKey("tensorrt", "sm_86", 1, "float16", 16, plugins=False),
    "`ascend`": PlanKey("ascend", "Ascend910B4", 1, "float16", 16),
    "`onnx`": PlanKey("onnx", None, 1, "float32", 16),
}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_heads": 2, "image_size": 56}
TOWER |= {"num_hidden_layers": 1, "depth": 1, "patch_size": 14, "deepstack_visual_indexes": [0]}
LIKE = {"ministral": "mistral", "gemma4_text": "gemma4_small"}


def rows_by_type():
    section = (Path(__file__).parents[2] / "README.md").read_text("utf-8").partition("## What runs where")[2]
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in section.split("\n\n")[1].splitlines())
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    return {kind: row for row in rows for kind in re.findall(r"`(\w+)`", row["`model_type`"])}


def config_of(kind):
    if kind in FAMILIES:
        written_as = "llama" if kind.startswith("internlm") else kind
        settings = {"model_type": written_as} | models.SETTINGS[LIKE.get(kind, kind)]
        return models.text_config(**settings).to_dict() | {"model_type": kind}
    decoder = MULTIMODAL_TYPES[kind][0]
    like = decoder if decoder in FAMILIES else "qwen3_moe" if "moe" in decoder else "qwen2"
    return {"model_type": kind, "text_config": config_of(like), "llm_config": config_of(like), "vision_config": TOWER}


def test_it_has_every_family():
    assert rows_by_type().keys() == {*FAMILIES, *MULTIMODAL_TYPES}


@pytest.mark.usefixtures("rtx_with_plugins")
@pytest.mark.parametrize(("kind", "row"), rows_by_type().items(), ids=rows_by_type())
def test_a_target_takes_a_family_in_each_format_unless_its_cell_says_no(tmp_path, kind, row):
    (tmp_path / "config.json").write_text(json.dumps(config_of(kind)))
    source = SourceModel.open(str(tmp_path))
    graph, tower = source.graph(True, CPU), source.tower(True, CPU) if source.vision else None
    assert {"none", *row["`--quant`"].split(", ")} == set(QUANTISATIONS)
    for quant in QUANTISATIONS:
        outline = Quantisation(source, graph, CompileOptions(quant=quant), CalibrationGroup(CPU), []).outline()
        for column, key in KEYS.items():
            if row[column] == "no":
                with pytest.raises(lmkiln.UsageError, match=r"ascend|--no-plugins"):
                    check_plans(outline, [key], tower)
            else:
                check_plans(outline, [key], tower)
