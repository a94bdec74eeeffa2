"""A checkpoint's `tokenizer.json`: its own wherever it has one, or else one made from an older kind of file."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from lmkiln.artifacts.text import TOKENIZER_FILE
from lmkiln.compiler.frontend.checkpoint.files import is_present, read_settings, read_text
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.errors import UsageError

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_definition(folder: Path) -> bytes | None:
    # Never rebuilt from the model's type: CodeQwen is a `qwen2` whose tokenizer is nothing like Qwen2's.
    if is_present(folder / TOKENIZER_FILE):
        return read_text(folder / TOKENIZER_FILE).encode()

    settings = Fields(read_settings(folder / "tokenizer_config.json"), "tokenizer_config.json")
    if is_present(folder / "tokenizer.model"):
        from lmkiln.compiler.frontend.tokenizer.from_sentencepiece import convert

        tokenizer = convert(folder / "tokenizer.model", settings, added := _added_tokens(folder, settings))
    elif is_present(folder / "vocab.json") and str(settings.values.get("tokenizer_class")).startswith("Qwen2"):
        tokenizer, added = _qwen(folder), _added_tokens(folder, settings)
    else:
        return None

    tokenizer.add_tokens([token for _, token in sorted(added.items())])
    for token_id, token in added.items():
        if (found := tokenizer.token_to_id(token.content)) != token_id:
            raise UsageError(f"{folder} adds the token {token.content} as id {token_id}, but its place is {found}.")
    return str(tokenizer.to_str()).encode()


def _added_tokens(folder: Path, settings: Fields) -> dict[int, AddedToken]:
    listed = read_settings(folder / "added_tokens.json")
    entries: dict[str, Any] = {str(token_id): {"content": content} for content, token_id in listed.items()}
    try:
        return {
            int(token_id): AddedToken(
                entry["content"],
                normalized=False,
                special=entry.get("special", True),
                **{flag: entry.get(flag, False) for flag in ("single_word", "lstrip", "rstrip")},
            )
            for token_id, entry in (entries | settings.section("added_tokens_decoder")).items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The added tokens of {folder} cannot be read: {error!r}.") from error


def _qwen(folder: Path) -> tokenizers.Tokenizer:
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    vocabulary = read_settings(folder / "vocab.json")
    try:
        tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"The vocab.json and merges.txt of {folder} cannot be read: {error}.") from error
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, in_bytes]), decoders.ByteLevel()
    return tokenizer
