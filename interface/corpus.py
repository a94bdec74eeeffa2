"""Token sequences to calibrate on, to measure on and to probe with."""

import codecs
import itertools
import json
import logging
import random
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from lmkiln.errors import UsageError
from lmkiln.runtime.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_FEWEST_TOKENS = 32  # below this, calibration would fit noise
_EVALUATION_LENGTH = 256
_MOST_CHARACTERS_PER_TOKEN = 16  # spares tokenising the whole of a large file
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def calibration_samples(tokenizer: Tokenizer, file: Path | None, count: int, length: int) -> list[list[int]]:
    """The first `count` consecutive windows of the file, or of the built-in text."""
    if file is None:
        ids = list(itertools.chain.from_iterable(_built_in("calibration.jsonl", tokenizer)))
    else:
        ids = tokenizer.encode(_read_text(file, count * length * _MOST_CHARACTERS_PER_TOKEN), add_special_tokens=False)
    origin = file or "The built-in calibration text"
    if len(ids) < min(_FEWEST_TOKENS, count * length):
        raise UsageError(f"{origin} has {len(ids)} tokens, too few to calibrate on. Thousands are best.")
    if len(ids) < count * length:
        log.warning("%s has %d tokens, short of %d samples of %d. Using them all.", origin, len(ids), count, length)

    # Prompts begin with the start token, where the model has one, and a model behaves differently without it.
    start = tokenizer.encode("")[:1]
    windows = [ids[first : first + length] for first in range(0, len(ids), length)][:count]
    return [window if window[: len(start)] == start else (start + window)[:length] for window in windows]


def evaluation_sequences(tokenizer: Tokenizer, context: int) -> list[list[int]]:
    """Built-in text that calibration never sees."""
    return [ids[: min(_EVALUATION_LENGTH, context)] for ids in _built_in("evaluation.jsonl", tokenizer)]


def probe_sequences(tokenizer: Tokenizer | None, vocabulary: int, lengths: Sequence[int]) -> list[list[int]]:
    """Real text where there is a tokenizer, so that activations have their real sizes."""
    if tokenizer is None:
        return [random.Random(length).choices(range(vocabulary), k=length) for length in lengths]
    documents = _built_in("evaluation.jsonl", tokenizer)
    return [list(itertools.islice(itertools.cycle(ids), n)) for n, ids in zip(lengths, documents, strict=False)]


def _built_in(name: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    for line in resources.files("lmkiln.texts").joinpath(name).read_bytes().splitlines():
        document = json.loads(line)
        if "text" in document:
            yield tokenizer.encode(document["text"])
        elif tokenizer.config.chat_template:
            yield tokenizer.encode_chat(document["messages"], open_reply=False)
        else:
            yield tokenizer.encode("\n\n".join(message["content"] for message in document["messages"]))


def _read_text(file: Path, characters: int) -> str:
    try:
        with file.open("rb") as raw:
            encoding = _ENCODINGS.get(raw.read(2), "utf-8-sig")
        with file.open(encoding=encoding) as text:  # turns CRLF into LF
            content = text.read(characters)
    except OSError as error:
        raise UsageError(f"Cannot read the calibration text {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise UsageError(f"{file} is neither UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8.")
    return content
