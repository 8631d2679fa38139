"""A SentencePiece tokenizer.model, as Llama 1 and 2 and their descendants have, read without its library."""

import struct
from collections import defaultdict
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from llama_wizard.bpe import merges_for

_SPACE = "▁"
# Field and value numbers of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_ALGORITHM, _UNIGRAM, _BPE = 3, 1, 2
_BEGIN_PIECE, _END_PIECE = 46, 47
_CHARACTER_MAP, _ADDS_PREFIX, _JOINS_SPACES = 2, 3, 4


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80 and shift < 70:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _message(data: bytes) -> dict[int, list[Any]]:
    """A protocol buffer's fields: integers, or the bytes of anything else."""
    fields, at = defaultdict(list), 0
    while at < len(data):
        tag, at = _varint(data, at)
        value: int | bytes
        if tag & 7 == 0:
            value, at = _varint(data, at)
        else:
            length, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            if at + length > len(data):
                raise ValueError("it is cut short")
            value, at = data[at : at + length], at + length
        fields[tag >> 3].append(value)
    return dict(fields)


def _settings(data: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _message(data).items()}


def begin_and_end(data: bytes) -> tuple[str, str]:
    trainer = _settings(_message(data)[_TRAINER][0])
    return trainer.get(_BEGIN_PIECE, b"<s>").decode(), trainer.get(_END_PIECE, b"</s>").decode()


def _model(pieces: list[tuple[str, float, int]], algorithm: int) -> models.Model:
    unknown = next(index for index, (_, _, kind) in enumerate(pieces) if kind == _UNKNOWN)
    has_bytes = any(kind == _BYTE for _, _, kind in pieces)
    if algorithm == _UNIGRAM:
        return models.Unigram([(text, score) for text, score, _ in pieces], unknown, has_bytes)
    if algorithm != _BPE:
        raise ValueError("it is neither BPE nor unigram")
    best_first = [text for text, _, kind in sorted(pieces, key=lambda piece: -piece[1]) if kind == _NORMAL]
    ids = {text: index for index, (text, _, _) in enumerate(pieces)}
    return models.BPE(ids, merges_for(best_first), unk_token=pieces[unknown][0], fuse_unk=True, byte_fallback=has_bytes)


def read_sentencepiece(data: bytes, config: dict[str, Any]) -> Tokenizer:
    """`config` is the tokenizer_config.json beside it, if there is one."""
    fields = _message(data)
    if not fields.keys() >= {_PIECES, _TRAINER, _NORMALIZER}:
        raise ValueError("it is cut short")
    pieces = [
        (piece[_TEXT].decode(), struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0], piece.get(_KIND, _NORMAL))
        for piece in map(_settings, fields[_PIECES])
    ]
    rules = _settings(fields[_NORMALIZER][0])
    tokenizer = Tokenizer(_model(pieces, _settings(fields[_TRAINER][0]).get(_ALGORITHM, _UNIGRAM)))

    steps: list[Any] = [normalizers.Precompiled(rules[_CHARACTER_MAP])] if rules.get(_CHARACTER_MAP) else []
    if rules.get(_JOINS_SPACES, True):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    adds_prefix = rules.get(_ADDS_PREFIX, True)
    if adds_prefix and config.get("legacy") is False:  # then text that follows a special token gets no space
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    elif adds_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undo: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=1)] if adds_prefix else undo)

    for text, _, kind in pieces:
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            tokenizer.add_tokens([AddedToken(text, special=kind != _USER_DEFINED, normalized=False)])
    begin = begin_and_end(data)[0]
    if config.get("add_bos_token", True) and (begin_id := tokenizer.token_to_id(begin)) is not None:
        tokenizer.post_processor = processors.TemplateProcessing([begin, "$A"], special_tokens=[(begin, begin_id)])
    return tokenizer
