"""Request fields of OpenAI, Anthropic, vLLM and LMDeploy that a route does not honour.

Each is harmless, which means that it cannot change an answer, or else it is refused. A field that none of them has is
ignored. docs/http.md lists them all, and a test holds it to these tables.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from lmkiln.runtime.server.errors import ApiError
from lmkiln.runtime.server.protocol import Body


class Refusal(NamedTuple):
    advice: str
    neutral: tuple[Any, ...] = ()  # values that ask for nothing, as null, false and empty ones do


HARMLESS = frozenset(
    {
        # labels
        *("user", "metadata", "safety_identifier", "request_id", "session_id", "client_metadata"),
        *("user_profile_id", "workspace_id"),
        # how, where and at what price it is computed
        *("service_tier", "speed", "priority", "inference_geo", "billing_policy", "fallbacks"),
        *("fallback_credit_token", "access_programs", "prediction", "guided_decoding_backend"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "diagnostics"),
        # nothing is stored, and no built-in tool runs
        *("store", "storage_routing", "background_options", "server_timeout_minutes", "max_tool_calls"),
        "truncation",  # it would act only on a prompt that is too long, which is refused
        "truncation_side",
        "spaces_between_special_tokens",  # of slow tokenizers
        "stream_options",  # where usage is always sent
        *("chat_template_kwargs", "enable_thinking", "add_generation_prompt"),  # where there is no template
    }
)

_WHOLE_HISTORY = "The server keeps no state, so send the whole conversation."
_FUNCTIONS = "Only the request's own function tools can be called."
_LOGPROBS = "/v1/chat/completions and /v1/completions give logprobs."
_IMAGES = "Put images in messages. --max-tiles, --max-pixels and an image's detail set their size."
_PENALTIES = "Use repetition_penalty or bad_words."
_BEAMS = "There is no beam search."
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # as Claude Code sends it

REFUSED = {
    "n": Refusal("Send a request for each answer.", (1,)),
    "best_of": Refusal("Use n with logprobs, and choose among them.", (1,)),
    "use_beam_search": Refusal(_BEAMS),
    "length_penalty": Refusal(_BEAMS, (1, 1.0)),
    "early_stopping": Refusal(_BEAMS),
    "allowed_token_ids": Refusal("Use logit_bias or structured_outputs."),
    "logits_processors": Refusal("Use logit_bias or structured_outputs."),
    "guided_whitespace_pattern": Refusal("Use a grammar."),
    "structural_tag": Refusal("Use tools or a grammar."),
    "repetition_detection": Refusal(_PENALTIES),
    "repetition_ngram_size": Refusal(_PENALTIES, (0,)),
    "repetition_ngram_threshold": Refusal(_PENALTIES, (0,)),
    "thinking_token_budget": Refusal("Use reasoning_effort or max_tokens.", (-1,)),
    "verbosity": Refusal("Ask for it in the prompt.", ("medium",)),
    "logprobs": Refusal(_LOGPROBS),
    "top_logprobs": Refusal(_LOGPROBS, (0,)),
    "return_logprob": Refusal(_LOGPROBS),
    "logprob_token_ids": Refusal("Use top_logprobs."),
    "prompt_logprobs": Refusal("Use echo with logprobs, at /v1/completions."),
    "truncate_prompt_tokens": Refusal("Shorten the prompt. /tokenize counts it."),
    "add_special_tokens": Refusal("The chat template writes them."),
    "chat_template": Refusal("Start the server with --chat-template."),
    "documents": Refusal("Put them in a message, or in chat_template_kwargs if the template takes them."),
    "input_ids": Refusal("Send token ids as the prompt of /v1/completions."),
    "prompt_embeds": Refusal("Send text or token ids."),
    "cache_salt": Refusal("All requests share one prefix cache. --no-enable-prefix-caching turns it off."),
    "functions": Refusal("Use tools."),
    "function_call": Refusal("Use tool_choice.", ("none", "auto")),
    "modalities": Refusal("The model writes only text.", (["text"],)),
    "audio": Refusal("The model writes only text."),
    "moderation": Refusal("Nothing is moderated."),
    "context_management": Refusal("Shorten the conversation before sending it.", (_KEEP_ALL_THINKING, {"edits": []})),
    "compaction": Refusal("Shorten the conversation before sending it."),
    **dict.fromkeys(("image", "image_data", "media_io_kwargs", "mm_processor_kwargs"), Refusal(_IMAGES)),
    **dict.fromkeys(("web_search_options", "mcp_servers", "container"), Refusal(_FUNCTIONS)),
    **dict.fromkeys(
        ("previous_response_id", "previous_input_messages", "conversation", "background", "thread", "resumption"),
        Refusal(_WHOLE_HISTORY),
    ),
    **dict.fromkeys(
        ("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text", "return_assistant_tokens_mask"),
        Refusal("Use return_token_ids, /tokenize and /detokenize."),
    ),
    **dict.fromkeys(
        ("return_routed_experts", "enable_response_messages", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        Refusal("Leave it out."),
    ),
}
_NOTHING: tuple[Any, ...] = (None, False, "", [], {})
_OF_ANOTHER_ROUTE = Refusal("It belongs to another route.")


def refuse_unhonoured(body: Body, honoured_elsewhere: Collection[str] = ()) -> None:
    for name, value in (body.model_extra or {}).items():
        if name in HARMLESS or (name not in REFUSED and name not in honoured_elsewhere):
            continue
        advice, neutral = REFUSED.get(name, _OF_ANOTHER_ROUTE)
        # By type too, since 0 equals False, and `prompt_logprobs: 0` does ask for something.
        if not any(type(value) is type(each) and value == each for each in (*_NOTHING, *neutral)):
            raise ApiError(400, f"{name} is not supported here. {advice}", "unsupported_parameter", name)
