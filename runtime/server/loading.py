"""How `serve`'s flags load a model. A fleet sends this to its replicas, so it is plain data, and light to import."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.errors import UsageError
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.text.template_override import TemplateOverride

if TYPE_CHECKING:
    from lmkiln.runtime.core.request import RequestMaker
    from lmkiln.runtime.executors.base import Executor
    from lmkiln.runtime.loader import LoadedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Loading:
    """An artifact, which of its plans to run, and within what limits."""

    artifact: Path
    target: str
    tp: int | None
    kv_bits: int | None
    limits: Limits
    prefix_caching: bool
    image_hosts: tuple[str, ...]
    template: TemplateOverride | None
    device: str | None  # these two are only checked
    dtype: str
    adapters: dict[str, Path] = field(default_factory=dict)  # by name
    speculate: str = "auto"

    @contextlib.contextmanager
    def loaded(self) -> Iterator[tuple["LoadedModel", "RequestMaker"]]:
        """The model, once it has passed its probes."""
        from lmkiln.runtime.engine import request_maker
        from lmkiln.runtime.loader import load_model

        model = load_model(
            self.artifact,
            self.target,
            self.tp,
            self.kv_bits,
            self.limits,
            self.image_hosts,
            self.adapters,
            self.speculate,
        )
        with contextlib.closing(model):
            executor = model.executor
            self._compare_with(executor)
            if self.template is not None:
                _override_template(model, self.template)
            tokens, context = executor.cache_tokens, executor.context
            log.info(f"The KV cache holds {tokens:,} tokens: {tokens / context:.1f} times the context of {context:,}.")
            if executor.state_count:
                log.info(f"{executor.state_count} slots of state serve {executor.max_sequences} sequences at once.")
            yield model, request_maker(model, self.prefix_caching)

    def _compare_with(self, executor: "Executor") -> None:
        if self.device in ("cuda", "cpu") and executor.device.type != self.device:
            raise UsageError(f"--device is {self.device}, but the plan {executor.key} runs on {executor.device} here.")
        if self.dtype not in ("auto", executor.key.dtype):
            log.warning("--dtype has no effect here: the artifact's plan is %s.", executor.key)
        if (self.limits.context or 0) > (compiled := executor.artifact.manifest.dimensions.context):
            log.warning("--session-len has no effect here: the artifact was compiled for %d tokens.", compiled)
        if (self.limits.sequences or 0) > (most := executor.max_sequences):
            log.warning("--max-batch-size has no effect here: the plan runs %d sequences at most.", most)


def _override_template(model: "LoadedModel", template: TemplateOverride) -> None:
    if (tokenizer := model.tokenizer) is None:
        raise UsageError("--chat-template needs a tokenizer, and this artifact has none.")
    start = tokenizer.config.special_tokens.get("bos_token", "")
    adds_start = tokenizer.encode("")[:1] == [tokenizer.token_to_id(start)]
    tokenizer.config = template.applied_to(tokenizer.config, start if adds_start else "")
