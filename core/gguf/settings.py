"""What the readers of all the architectures ask of a GGUF header."""

import struct
from collections.abc import Callable
from typing import Any

from llama_wizard.architecture.families.common import MOST_LAYERS
from llama_wizard.checkpoint.stored import FETCH_AGAIN, StoredTensor
from llama_wizard.checkpoint.values import Values, is_positive
from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.gguf.header import Header

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
USE_ANOTHER_PROGRAM = "Serve it with Ollama or llama.cpp, and use `--provider remote --base-url URL`."

# Ollama's own converter has spelled these differently. Its newer releases translate them in the same way.
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_MOST_FACTORS = 4096


def missing_tensor(header: Header, name: str) -> BadInputError:
    return BadInputError(f"{header.file} has no tensor {name}.", FETCH_AGAIN)


class Settings(Values):
    """The keys of the file's architecture, without that prefix, and what only its tensors tell."""

    def __init__(self, header: Header, has_weights: bool) -> None:
        prefix = f"{header.architecture}."
        own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
        respelled = {ours: own[theirs] for theirs, ours in _OLLAMA_KEYS.items() if theirs in own}
        super().__init__(respelled | own, str(header.file), "GGUF header")
        self.header, self._has_weights = header, has_weights
        if (blocks := self.count("block_count")) > MOST_LAYERS:
            raise self.refuse("block_count", f"at most {MOST_LAYERS} there")
        # The last blocks may predict tokens further ahead, which takes no part in an answer.
        ahead = self.count("nextn_predict_layers") if self.get("nextn_predict_layers") else 0
        if ahead >= blocks:
            raise self.refuse("nextn_predict_layers", "fewer than block_count there")
        self.blocks, self.layers = blocks, range(blocks - ahead)

    def unsupported(self, what: str) -> BadInputError:
        return BadInputError(f"{self.source} {what}, which the bundled engine does not run.", USE_ANOTHER_PROGRAM)

    def has(self, name: str) -> bool:
        return name in self.header.tensors

    def layers_with(self, name: str) -> list[int]:
        return [layer for layer in self.layers if self.has(f"blk.{layer}.{name}")]

    def rows(self, name: str) -> int:
        """Of a matrix, or of each expert's."""
        return self._matrix(name).shape[-2]

    def width(self, down: str) -> int | None:
        """Of a feed-forward, by its down projection in the first layer that has one. Some files state a wrong one."""
        layers = self.layers_with(f"{down}.weight")
        return self.columns(f"blk.{layers[0]}.{down}.weight") if layers else None

    def columns(self, name: str) -> int:
        return self._matrix(name).shape[-1]

    def _matrix(self, name: str) -> StoredTensor:
        if (tensor := self.header.tensors.get(name)) is None:
            raise missing_tensor(self.header, name)
        if len(tensor.shape) < 2 or not tensor.size:
            raise tensor.refuse(f"has shape {list(tensor.shape)}, but should be a matrix")
        return tensor

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A key may have one whole number for all the layers, or one for each."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * len(self.layers)
        if len(values) < len(self.layers) or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refuse(key, "a whole number there, or one for each layer")
        return values[: len(self.layers)]

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. The key may list them, or give a period whose last layer alone is unflagged."""
        if isinstance(self.get(key), list):
            return [bool(each) for each in self.by_layer(key)]
        period = self.count(key, period)
        return [(layer + 1) % period > 0 for layer in self.layers]

    def alike(self, key: str, default: int | None = None, among: Callable[[int], bool] = lambda layer: True) -> int:
        """The one value that a key has in these layers, but for those where it is 0."""
        values = {value for layer, value in enumerate(self.by_layer(key, default)) if value and among(layer)}
        if len(values) != 1:
            raise self.refuse(key, "one positive number there for all the layers of a kind")
        return values.pop()

    def factors(self, name: str) -> list[float] | None:
        """What divides each rotary frequency. Without the weights they are ones, which is enough for a plan."""
        if (tensor := self.header.tensors.get(name)) is None:
            return None
        if tensor.dtype != "F32" or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= _MOST_FACTORS:
            raise tensor.refuse("is not a short vector of F32")
        if not self._has_weights:
            return [1.0] * tensor.shape[0]
        try:
            with tensor.file.open("rb") as file:
                file.seek(tensor.offset)
                values = [value for (value,) in struct.iter_unpack("<f", file.read(tensor.size))]
        except OSError as error:
            raise BadInputError(f"Can't read {tensor.file}: {describe_os_error(error)}.", FETCH_AGAIN) from error
        if not all(value > 0 for value in values):
            raise tensor.refuse("holds a factor that is not positive")
        return values

    def _yarn(self) -> dict[str, Any]:
        for key in ("rope.scaling.yarn_ext_factor", "rope.scaling.attn_factor"):
            if self.get(key, 1) != 1:
                raise self.unsupported(f"has YaRN with {key} {self.get(key)!r:.40}")
        original = self.get("rope.scaling.original_context_length") or self.count("context_length")
        rope = {"rope_type": "yarn", "original_max_position_embeddings": original}
        for ours, key in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("attention_factor", "attn_factor")):
            if self.get(f"rope.scaling.yarn_{key}"):
                rope[ours] = self.number(f"rope.scaling.yarn_{key}")
        if self.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": self.number("rope.scaling.yarn_log_multiplier")}
        return rope | {"truncate": self.flag("rope.scaling.yarn_truncate", True)}

    def _by_frequency(self) -> dict[str, Any] | None:
        """The converter turns Llama 3's scaling into a factor for each frequency, which is how LongRoPE is stated."""
        every, short, long = map(self.factors, ROTARY_TENSORS)
        if not (short := every or short):
            return None
        if not all(map(is_positive, [*short, *(long or [])])):
            raise self.unsupported("has rotary factors that stop some frequencies")
        original = None if every else self.get("rope.scaling.original_context_length")
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": every or long,
            "attention_factor": self.number("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original or self.count("context_length"),
        }

    def rope(self, theta: float = 1e4) -> dict[str, Any]:
        """`rope_parameters`. The sections of M-RoPE are left out, since they differ only for images."""
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", theta)}
        kind = self.text("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear") or 1
        if kind not in ("linear", "yarn", "longrope", "none", "default", "mrope", ""):
            raise self.unsupported(f"has the rotary scaling {kind!r:.40}")
        is_scaled = kind in ("linear", "yarn") and factor != 1
        if by_frequency := self._by_frequency():
            if is_scaled:
                raise self.unsupported(f"has {kind} rotary scaling beside a factor for each frequency")
            return rope | by_frequency
        if not is_scaled:
            return rope
        return rope | {"factor": factor} | (self._yarn() if kind == "yarn" else {"rope_type": "linear"})
