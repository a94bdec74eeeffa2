import pytest

import lmkiln
from tests.support import models

CONTEXT = 1024
TEMPLATE = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }} in <tool_call>{{ eos_token }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}<|start|>assistant\n"
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="session")
def served_artifact(tmp_path_factory):
    model = models.make_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=CONTEXT)
    models.edit_json(model / "tokenizer_config.json", chat_template=TEMPLATE)
    return lmkiln.compile(model, tmp_path_factory.mktemp("served"), target="onnx", kv_bits=16)
