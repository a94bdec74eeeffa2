"""Converts a SentencePiece model to the `tokenizers` library, and holds the result to sentencepiece itself."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from lmkiln.compiler.frontend.checkpoint.files import require_content
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.frontend.tokenizer.config import token_text
from lmkiln.errors import CheckError, UsageError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_Piece = ModelProto.SentencePiece
_TRIALS = (
    "The kiln's door stays shut until it has cooled, which takes 36 hours (or 1.5 days).",
    "def area(shape):\n    if shape.sides == 4:\n        return shape.width * shape.height\n\n\treturn None\n",
    "窑里的温度是一千二百度。窯の温度は高い。Печь остыла. Größe, naïve, déjà vu 🔥",
    "two  spaces,   three, and a last one ",
)


def convert(path: Path, settings: Fields, added: Mapping[int, AddedToken]) -> tokenizers.Tokenizer:
    """The equivalent tokenizer, without added tokens. Those may take a piece's id, as InternLM2's chat markers do."""
    require_content(path)
    try:
        proto = ModelProto.FromString(path.read_bytes())
        proto.normalizer_spec.add_dummy_prefix &= settings.flag("add_prefix_space", True)
        original = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    except (DecodeError, RuntimeError, ValueError) as error:
        raise UsageError(f"{path} is not a SentencePiece model, and there is no tokenizer.json beside it.") from error
    for token_id, token in added.items():
        if 0 <= token_id < len(proto.pieces) and proto.pieces[token_id].piece != token.content:
            proto.pieces[token_id].piece, proto.pieces[token_id].type = token.content, _Piece.CONTROL

    whole = [piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED]
    tokenizer = tokenizers.Tokenizer(_model(path, proto, bool(whole)))
    _set_spacing(tokenizer, proto.normalizer_spec, whole, every_part=settings.flag("legacy", True))
    markers = (piece.piece for piece in proto.pieces if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN))
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False, special=True) for marker in markers])

    # To a unigram model, "0" + "00" and "00" + "0" are equally likely, and rounding picks one.
    comparable = sorted if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM else list
    for text in _TRIALS:
        ids, expected = tokenizer.encode(text).ids, original.encode(text)
        if comparable(ids) != comparable(expected):
            raise CheckError(
                f"{path} does not convert faithfully: {text!r} should be {expected}, but is {ids}. "
                "Put a tokenizer.json beside it."
            )
    _set_ends(tokenizer, original, settings, added)
    return tokenizer


def _model(path: Path, proto: Any, has_whole_pieces: bool) -> models.Model:
    trainer = proto.trainer_spec
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == _Piece.UNKNOWN)
    if trainer.model_type == TrainerSpec.UNIGRAM:
        return models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], unknown, trainer.byte_fallback)
    if trainer.model_type != TrainerSpec.BPE:
        raise UsageError(f"{path} is neither a BPE nor a unigram model. Put a tokenizer.json beside it.")

    # SentencePiece joins whichever neighbours make the best-scored piece. Among equals, which runs of spaces are, it
    # takes the leftmost, so that the piece on the left keeps growing.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    cuts = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=has_whole_pieces,  # no merge leads to those
    )


def _set_spacing(tokenizer: tokenizers.Tokenizer, rules: Any, whole: list[str], every_part: bool) -> None:
    """`every_part`: the leading space is added after each special token too, as older transformers did."""
    normalise: list[normalizers.Normalizer] = []
    split: list[pre_tokenizers.PreTokenizer] = []
    decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        normalise.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        normalise += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if rules.add_dummy_prefix:
        decode.append(decoders.Strip(" ", left=1))
        if every_part:
            normalise.append(normalizers.Prepend(_SPACE))
        else:
            split.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        split.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*normalise, normalizers.Replace(" ", _SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(split) if split else None
    tokenizer.decoder = decoders.Sequence(decode)


def _set_ends(
    tokenizer: tokenizers.Tokenizer, original: Any, settings: Fields, added: Mapping[int, AddedToken]
) -> None:
    added_ids = {token.content: token_id for token_id, token in added.items()}
    template, ends = ["$A"], []
    for end, own_id, place in (("bos", original.bos_id(), 0), ("eos", original.eos_id(), 2)):
        named = token_text(settings.values.get(f"{end}_token"))
        token_id = added_ids.get(named, tokenizer.get_vocab().get(named, own_id))
        if settings.flag(f"add_{end}_token", end == "bos") and token_id >= 0:
            template.insert(place, end)
            ends.append({"id": end, "ids": [token_id], "tokens": [tokenizer.id_to_token(token_id) or named]})
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ends)
