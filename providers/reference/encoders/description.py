"""What an encoder's files say about how to run it. Reading them needs no torch and no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_wizard import checkpoint, encoder_files
from llama_wizard.encoder_files import Module, Task
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json

BATCH_TOKENS = 4096  # of one forward pass, with padding; a longer input runs alone
_UNSTATED_CONTEXT = 512
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
# Each mode, and its flag in older files. The vectors of several flags are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# These number their positions from after the padding token's id, which leaves two fewer for text.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def size_in(settings: dict[str, Any], *keys: str) -> int | None:
    """The first of these settings that is a positive whole number."""
    return next((size for size in map(settings.get, keys) if isinstance(size, int) and size > 0), None)


@dataclass(frozen=True)
class Layer:
    """A step after pooling: a dense layer with its activation, or normalization."""

    module: Module
    activation: str = "Identity"  # a class in torch.nn


class EncoderDescription:
    """An encoder's settings. Whatever would change its results and is not implemented is refused here."""

    def __init__(self, name: str, folder: Path, task: Task) -> None:
        self.name = name
        self.folder = folder
        self.task = task
        self.config = checkpoint.read_config(folder, name)
        self._transformer = read_model_json(folder / encoder_files.TRANSFORMER_SETTINGS, required=False)
        self._settings = read_model_json(folder / encoder_files.MODEL_SETTINGS, required=False)
        self.lowercases = bool(self._transformer.get("do_lower_case"))
        self.pooling: list[str] = []
        self.pools_prompt = True
        self.layers: list[Layer] = []
        self._check_input_format()
        self._read_modules(encoder_files.read_modules(folder))
        self.score_activation = self._score_activation() if task == "rerank" else "Identity"

    def _unsupported(self, feature: str) -> BadInputError:
        fix = "Choose another model, or serve it with another program and use `--provider remote`."
        return BadInputError(f"{self.name} uses {feature}, which llama-wizard does not implement.", fix)

    def _check_input_format(self) -> None:
        if "message" in (self._transformer.get("modality_config") or {}):
            raise self._unsupported("a chat template for its inputs")
        if self._transformer.get("processing_kwargs"):
            raise self._unsupported("processing_kwargs")

    def _activation(self, path: object) -> str:
        if not str(path).startswith("torch.") or (name := str(path).rpartition(".")[2]) not in _ACTIVATIONS:
            raise self._unsupported(f"the activation {path}")
        return name

    def _score_activation(self) -> str:
        """Each release of sentence-transformers has saved it in another place."""
        return self._activation(
            self._settings.get("activation_fn")
            or (self.config.get("sentence_transformers") or {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )

    def _read_modules(self, modules: list[Module]) -> None:
        kinds = [module.kind for module in modules]
        if self.task == "rerank":
            is_known = kinds in ([], ["Transformer"])
        else:
            is_known = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
        if not is_known:
            raise self._unsupported(f"the modules {', '.join(kinds)}")
        if modules and modules[0].folder != self.folder:
            raise self._unsupported("a transformer in a subfolder")
        if self.task == "embed":
            self._read_pooling(modules[1].settings())
            self.layers = [self._dense(module) if module.kind == "Dense" else Layer(module) for module in modules[2:]]

    def _read_pooling(self, settings: dict[str, Any]) -> None:
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if settings.get(flag)]
        modes = settings.get("pooling_mode") or flagged or "mean"
        self.pooling = [str(mode) for mode in (modes if isinstance(modes, list) else [modes])]
        if not set(self.pooling) <= _POOLING_FLAGS.keys():
            raise self._unsupported(f"the pooling mode {modes}")
        self.pools_prompt = bool(settings.get("include_prompt", True))

    def _dense(self, module: Module) -> Layer:
        settings = module.settings()
        ends = {settings.get(key) or "sentence_embedding" for key in ("module_input_name", "module_output_name")}
        if settings.get("use_residual") or ends != {"sentence_embedding"}:
            raise self._unsupported("a dense layer with a residual, or one for other features than the pooled vector")
        return Layer(module, self._activation(settings.get("activation_function") or "torch.nn.Tanh"))

    @property
    def _positions(self) -> int | None:
        positions = size_in(self.config, "max_position_embeddings", "n_positions")
        return positions and positions - (2 if self.config.get("model_type") in _OFFSET_POSITIONS else 0)

    @property
    def usual_length(self) -> int:
        """The longest input that sentence-transformers would read whole."""
        tokenizer = read_model_json(self.folder / "tokenizer_config.json", required=False)
        stated = size_in(self._transformer, "max_seq_length") or size_in(tokenizer, "model_max_length")
        # A tokenizer with no limit states an enormous one.
        limits = [limit for limit in (stated, self._positions) if limit and limit <= 2**24]
        return min(limits, default=_UNSTATED_CONTEXT)

    @property
    def context(self) -> int:
        """The longest input that it can read at all."""
        return self._positions or self.usual_length

    @property
    def truncated_width(self) -> int | None:
        """The dimensions that it was saved to give, if those are fewer than it computes."""
        return size_in(self._settings, "truncate_dim")

    def prompt(self, name: str | None) -> str:
        """The text that goes before an input. `query` and `document` are always known, and may be empty."""
        prompts = self._settings.get("prompts") or {}
        name = name or self._settings.get("default_prompt_name")
        if name == "document":
            return str(next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), ""))
        if name and name != "query" and name not in prompts:
            known = ", ".join(sorted({"query", "document", *prompts}))
            raise BadInputError(f"{self.name} has no prompt called {name!r}.", f"Choose from: {known}.")
        return str(prompts.get(name) or "")
