"""InternVL's makers' prompt format as a chat template.

They define it in a `conversation.py` beside the weights, and the same name has had different system texts. So the
literals of that file are read, from its syntax tree. It is never run.
"""

import ast
import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.artifacts.text import TextConfig
from lmkiln.compiler.frontend.checkpoint.files import is_present
from lmkiln.compiler.frontend.models.vision.specs import VisionModel
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Format:
    """Each turn is its role's opening, its text and the separator. The fields carry the makers' names."""

    system_message: str
    sep: str
    system_template: str = "<|im_start|>system\n{system_message}"
    roles: tuple[str, str] = ("<|im_start|>user\n", "<|im_start|>assistant\n")


# For a folder without the file. The texts are those that the models were trained with.
_VERSION_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_VERSION_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)
_KNOWN = {
    "internlm2-chat": _Format(_VERSION_2, "<|im_end|>"),
    "Hermes-2": _Format(_VERSION_2, "<|im_end|>"),
    "internvl2_5": _Format(_VERSION_2_5, "<|im_end|>\n"),
}

_TEMPLATE = """\
{%- set given = messages if messages[0].role == "system" else [{"role": "system", "content": system}] + messages -%}
{{- start -}}
{%- for message in given -%}
  {%- set opening = openings.get(message.role, openings.user | replace("user", message.role)) -%}
  {{- opening ~ message.content ~ (system_end if message.role == "system" else "") ~ separator -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- openings.assistant -}}{%- endif -%}
"""


def with_conversation(
    text: TextConfig, model: VisionModel, folder: Path, token_to_id: Callable[[str], int | None], adds_start: bool
) -> TextConfig:
    """Adds the makers' template to a text config. `adds_start` says whether the tokenizer prepends the start token."""
    named = model.language.get("eos_token_id")
    ends = [*text.end_ids, *(named if isinstance(named, list) else [named])]
    template = text.chat_template
    if model.conversation is not None:
        if form := _read_format(folder / "conversation.py", model.conversation) or _KNOWN.get(model.conversation):
            start = text.special_tokens.get("bos_token", "") if adds_start else ""
            template = _template(form, model.system_message or form.system_message, start)
            ends.append(token_to_id(form.sep.strip()))
        else:
            log.warning("lmkiln does not know the template %s. Using the tokenizer's own.", model.conversation)
    end_ids = tuple(sorted({end for end in ends if type(end) is int}))
    return dataclasses.replace(text, chat_template=template, end_ids=end_ids)


def _read_format(path: Path, name: str) -> _Format | None:
    if not is_present(path):
        return None
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from error
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        match _keywords(call):
            case {
                "name": found,
                "sep_style": "MPT",
                "system_template": str(system_template),
                "system_message": str(system_message),
                "roles": (str(user), str(assistant)),
                "sep": str(sep),
            } if found == name:
                return _Format(system_message, sep, system_template, (user, assistant))
    return None


def _keywords(call: ast.Call) -> dict[str | None, Any]:
    """A call's keyword arguments: the values of literals, and the names of enumeration members."""
    values = {}
    for keyword in call.keywords:
        with contextlib.suppress(ValueError, TypeError):
            given = keyword.value
            values[keyword.arg] = given.attr if isinstance(given, ast.Attribute) else ast.literal_eval(given)
    return values


def _template(form: _Format, system_message: str, start: str) -> str:
    system_opening, _, system_end = form.system_template.partition("{system_message}")
    constants = {
        "start": start,
        "system": system_message,
        "system_end": system_end,
        "openings": {"system": system_opening, "user": form.roles[0], "assistant": form.roles[1]},
        "separator": form.sep,
    }
    lines = (f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in constants.items())
    return "".join(lines) + _TEMPLATE
