"""A GGUF's vocabulary, and the tokenizer.json that tokenizes as llama.cpp does with it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from llama_wizard.bpe import merges_for
from llama_wizard.errors import BadInputError
from llama_wizard.gguf.pre_tokenizers import BY_ARCHITECTURE, PRE_TOKENIZERS, UNNAMED

_Item = TypeVar("_Item")

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"
_BYTE_LEVEL, _SENTENCEPIECE, _GEMMA4 = "gpt2", "llama", "gemma4"
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_LLAMA3_END_OF_TURN = 128009
_USE_ANOTHER = "Use a safetensors copy of the model, which brings its own tokenizer."

# The converter keeps only one of a model's end tokens, so the others are known by their text, as in llama.cpp.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<EOT>", "▁<EOT>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)


class Vocabulary:
    """The `tokenizer.ggml.*` keys. Making one refuses an unknown kind of tokenizer, and reads no list."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self._metadata, self._source = metadata, source
        self._architecture = str(metadata.get("general.architecture"))
        self._named = self._value("pre", str) or UNNAMED
        model = self._value("model", str)
        if model in (None, "none", "no_vocab"):
            raise BadInputError(f"{source} holds no tokenizer.", _USE_ANOTHER)
        if model not in (_BYTE_LEVEL, _SENTENCEPIECE, _GEMMA4):
            raise BadInputError(f"{source} has the tokenizer {model!r:.60}, which llama-wizard lacks.", _USE_ANOTHER)
        # Ollama labels Gemma 4's as SentencePiece.
        self._kind = _GEMMA4 if self._named == _GEMMA4 else model
        if self._kind == _BYTE_LEVEL and self._named not in PRE_TOKENIZERS:
            problem = f"{source} has the pre-tokenizer {self._named!r:.60}, which llama-wizard lacks."
            raise BadInputError(problem, _USE_ANOTHER)

    def _damaged(self, fault: str) -> BadInputError:
        return BadInputError(f"The tokenizer in {self._source} is damaged: {fault}.", "Download or convert it again.")

    def _value(self, key: str, kind: type[_Item]) -> _Item | None:
        value = self._metadata.get(_KEY + key)
        if value is not None and not isinstance(value, kind):
            raise self._damaged(f"{_KEY}{key} has the wrong type")
        return value

    def _flag(self, key: str, default: bool) -> bool:
        value = self._value(key, bool)
        return default if value is None else value

    def _list(self, key: str, *kinds: type, least: int = 0) -> list[Any]:
        items = self._value(key, list) or []
        if not set(map(type, items)) <= set(kinds):
            raise self._damaged(f"{_KEY}{key} has the wrong type")
        if len(items) < least:
            raise self._damaged(f"{_KEY}{key} is {'too short' if items else 'missing'}")
        return items

    @cached_property
    def tokens(self) -> list[str]:
        listed = self._list("tokens", str, least=1)
        return [token or f"[EMPTY_{id}]" for id, token in enumerate(listed)]

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = {token: id for id, token in enumerate(self.tokens)}
        if len(ids) < len(self.tokens):
            twice = next(token for id, token in enumerate(self.tokens) if ids[token] != id)
            raise self._damaged(f"it lists the token {twice!r:.60} twice")
        return ids

    @cached_property
    def _types(self) -> list[int]:
        if _KEY + "token_type" not in self._metadata:
            return [_NORMAL] * len(self.tokens)
        return self._list("token_type", int, least=len(self.tokens))[: len(self.tokens)]

    @cached_property
    def _pre_tokenizer(self) -> str:
        if self._named != UNNAMED:
            return self._named
        if self._ids.get("<|eot_id|>") == _LLAMA3_END_OF_TURN:
            return "llama-bpe"
        return BY_ARCHITECTURE.get(self._architecture, UNNAMED)

    def warnings(self) -> list[str]:
        if self._kind != _BYTE_LEVEL or self._pre_tokenizer != UNNAMED:
            return []
        return [
            "This model's file names no pre-tokenizer, so text is split by llama.cpp's default rules. "
            "They may differ from the model's training, which makes answers a little worse."
        ]

    def id_of(self, *roles: str) -> int | None:
        """Of the first of these roles, such as "bos", that has a token. Converters write -1 for none."""
        defaults = _SENTENCEPIECE_IDS if self._kind == _SENTENCEPIECE else {}
        for role in roles:
            for id in (self._value(f"{role}_token_id", int), defaults.get(role)):
                if id is not None and 0 <= id < len(self.tokens):
                    return id
        return None

    def token_of(self, *roles: str) -> str | None:
        id = self.id_of(*roles)
        return None if id is None else self.tokens[id]

    @property
    def begin(self) -> str | None:
        """The token that every text starts with, if there is one."""
        is_usual = self._kind != _BYTE_LEVEL or PRE_TOKENIZERS[self._pre_tokenizer].adds_begin
        # Gemma 4 needs it, though early files say otherwise.
        return self.token_of("bos") if self._kind == _GEMMA4 or self._flag("add_bos_token", is_usual) else None

    @cached_property
    def end_ids(self) -> list[int]:
        ids = [self.id_of(role) for role in ("eos", "eot", "eom")]
        ids += [id for id in self._list("eos_token_ids", int) if 0 <= id < len(self.tokens)]  # Ollama's own key
        ids += [self._ids.get(token) for token in _ENDS]
        if "</s>" in self._ids and self._types[self._ids["</s>"]] == _CONTROL:  # elsewhere it is an HTML tag
            ids.append(self._ids["</s>"])
        # In gpt-oss's format this ends the reasoning, and the answer is still to come.
        goes_on = self._ids.get("<|end|>") if "<|return|>" in self._ids else None
        return [id for id in dict.fromkeys(ids) if id is not None and id != goes_on]

    @property
    def infill_marks(self) -> list[str]:
        """The tokens that come before the prefix, the suffix and the answer. Empty unless the file names all three."""
        roles = (("fim_pre", "prefix"), ("fim_suf", "suffix"), ("fim_mid", "middle"))
        marks = [mark for names in roles if (mark := self.token_of(*names))]
        return marks if len(marks) == len(roles) else []

    def _added_tokens(self) -> list[dict[str, Any]]:
        """The tokens that are matched whole. Some converters mark the start, end and infill tokens as ordinary."""
        special = {id for id, kind in enumerate(self._types) if kind in (_CONTROL, _UNKNOWN)}
        special |= {self._ids[token] for token in (self.token_of("bos"), *self.infill_marks) if token}
        special |= set(self.end_ids)
        # Phi-3's chat marks swallow the whitespace after them, which the file has no way to say.
        strips = self._architecture == "phi3" and self._kind == _SENTENCEPIECE
        return [
            {
                "id": id,
                "content": token,
                "special": id in special,
                "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for id, token in enumerate(self.tokens)
            if id in special or self._types[id] == _USER_DEFINED
        ]

    def _merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        if self._kind == _SENTENCEPIECE:
            scores = self._list("scores", int, float, least=len(self.tokens))
            ordinary = [token for token, id in ids.items() if self._types[id] in (_NORMAL, _USER_DEFINED)]
            return merges_for(sorted(ordinary, key=lambda token: -scores[ids[token]]))
        pairs = (merge.partition(" ") for merge in self._list("merges", str, least=1))
        # llama.cpp puts up with a merge of tokens that don't exist. The tokenizers library does not.
        return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]

    def _byte_level_steps(self) -> dict[str, Any]:
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in PRE_TOKENIZERS[self._pre_tokenizer].patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if self._flag("normalizer.nfc", False) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
        }

    def _sentencepiece_steps(self) -> dict[str, Any]:
        escape = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        undo: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        undo += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._kind == _SENTENCEPIECE and self._flag("add_space_prefix", True):
            escape.insert(0, {"type": "Prepend", "prepend": _SPACE})
            undo.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": escape},
            "decoder": {"type": "Sequence", "decoders": undo},
        }

    def _post_processor(self) -> dict[str, Any] | None:
        """Adds only the start token: a prompt that ended with the end token could not be continued."""
        if not (begin := self.begin):
            return None
        start = {"SpecialToken": {"id": begin, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {begin: {"id": begin, "ids": [self._ids[begin]], "tokens": [begin]}},
        }

    def tokenizer_json(self) -> dict[str, Any]:
        added = self._added_tokens()
        # The converter pads the list to the embedding's height. Without those, such an id decodes to nothing.
        used = max((id for id, kind in enumerate(self._types) if kind != _UNUSED), default=0)
        last = max(used, added[-1]["id"]) if added else used
        ids = {token: id for token, id in self._ids.items() if id <= last}
        is_byte_level = self._kind == _BYTE_LEVEL
        model = {
            "type": "BPE",
            "unk_token": None if is_byte_level else self.token_of("unknown"),
            "fuse_unk": not is_byte_level,
            "byte_fallback": not is_byte_level,
            "ignore_merges": is_byte_level and PRE_TOKENIZERS[self._pre_tokenizer].ignores_merges,
            "vocab": ids,
            "merges": self._merges(ids),
        }
        steps = self._byte_level_steps() if is_byte_level else self._sentencepiece_steps()
        return {
            "version": "1.0",
            "added_tokens": added,
            **steps,
            "post_processor": self._post_processor(),
            "model": model,
        }
