"""An encoder's tensors: the transformer, then pooling, dense layers and normalization."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

from llama_wizard import encoder_files
from llama_wizard.checkpoint import FETCH_AGAIN
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.providers.reference.encoders.description import EncoderDescription, Layer
from llama_wizard.providers.reference.encoders.inputs import Tokens

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_Step = Callable[[torch.Tensor], torch.Tensor]


@contextmanager
def _loading(description: EncoderDescription, trusts_code: bool) -> Iterator[None]:
    """transformers raises errors of many types for a model that it can't read."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except UserError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise MachineError(f"{description.name} does not fit in memory.", "Choose a smaller model.") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        needs_trust = "auto_map" in description.config and not trusts_code
        fix = "It brings code of its own. If you trust it, use `--trust-remote-code`." if needs_trust else FETCH_AGAIN
        raise BadInputError(f"transformers can't load {description.name}: {cause}", fix) from error


def _load_transformer(description: EncoderDescription, dtype: str, trusts_code: bool) -> Any:
    saved_as = encoder_files.class_name(description.config)
    kind: Any = transformers.AutoModel
    if description.task == "rerank":
        kind = transformers.AutoModelForSequenceClassification
    elif saved_as.endswith("T5EncoderModel"):  # AutoModel would add T5's decoder
        kind = getattr(transformers, saved_as)
    model, report = kind.from_pretrained(
        description.folder, dtype=_DTYPES[dtype], trust_remote_code=trusts_code, output_loading_info=True
    )
    # transformers fills missing weights with random numbers. An embedding does not use BERT's own pooler.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise BadInputError(f"{description.name} lacks the weight {missing[0]}.", FETCH_AGAIN)
    model.config.use_cache = False
    return model.eval()


def _load_layer(layer: Layer, device: str) -> _Step:
    if layer.module.kind == "Normalize":
        return partial(functional.normalize, dim=-1)
    safe, pickled = (layer.module.folder / name for name in encoder_files.MODULE_WEIGHTS)
    if safe.exists():
        from safetensors.torch import load_file

        tensors = load_file(safe)
    else:
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
    outputs, inputs = tensors["linear.weight"].shape
    linear = torch.nn.Linear(inputs, outputs, bias="linear.bias" in tensors)
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in tensors.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, layer.activation)()).to(device)


def _pool(mode: str, states: torch.Tensor, first: int) -> torch.Tensor:
    """One input's states, as [tokens, width], become a vector. Tokens before `first` are left out."""
    kept = states[first:].float()
    match mode:
        case "cls":
            return kept[0]
        case "lasttoken":
            return kept[-1]
        case "max":
            return kept.amax(0)
        case "mean_sqrt_len_tokens":
            return kept.sum(0).div(len(kept) ** 0.5)
        case "weightedmean":
            positions = torch.arange(first + 1, len(states) + 1, dtype=kept.dtype, device=kept.device)
            return positions @ kept / positions.sum()
    return kept.mean(0)


class Network:
    """A loaded encoder."""

    def __init__(self, description: EncoderDescription, device: str, dtype: str, threads: int, trusts: bool) -> None:
        torch.set_num_threads(threads)
        self._description = description
        self._device = device
        with _loading(description, trusts):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(description.folder, trust_remote_code=trusts)
            self._model = _load_transformer(description, dtype, trusts).to(device)
            self._layers = [_load_layer(layer, device) for layer in description.layers]
            self._score: _Step = getattr(torch.nn, description.score_activation)()
            self._padding: int | None = getattr(self._model.config, "pad_token_id", None)
            self.width = self._outputs([Tokens([0])]).shape[1]
        self.vocab_size: int = self._model.get_input_embeddings().num_embeddings
        self.weights_bytes: int = sum(weight.nbytes for weight in self._model.parameters())

    @property
    def takes_batches(self) -> bool:
        """A decoder that reranks finds each input's last token by the padding token, which it may lack."""
        return self._description.task == "embed" or self._padding is not None

    def _padded(self, rows: list[Sequence[int]], padding: int = 0) -> torch.Tensor:
        length = max(map(len, rows))
        return torch.tensor([[*row, *[padding] * (length - len(row))] for row in rows], device=self._device)

    @torch.inference_mode()
    def _outputs(self, batch: Sequence[Tokens]) -> torch.Tensor:
        inputs = {
            "input_ids": self._padded([each.ids for each in batch], max(self._padding or 0, 0)),
            "attention_mask": self._padded([[1] * len(each.ids) for each in batch]),
        }
        if any(each.segments for each in batch):
            inputs["token_type_ids"] = self._padded([each.segments or [0] * len(each.ids) for each in batch])
        output = self._model(**inputs)
        if self._description.task == "rerank":
            return self._score(output.logits.float())
        pooled = [
            torch.cat([_pool(mode, states[: len(each.ids)], each.unpooled) for mode in self._description.pooling])
            for each, states in zip(batch, output.last_hidden_state, strict=True)
        ]
        vectors = torch.stack(pooled)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors

    def run(self, batch: Sequence[Tokens], dimensions: int | None) -> list[list[float]]:
        """Each input's vector, or its one score. A unit vector that is shortened is scaled to unit length again."""
        try:
            rows = self._outputs(batch)
        except torch.OutOfMemoryError as error:
            raise MachineError("The GPU ran out of memory.", "Free some, or lower max_seq_len.") from error
        if dimensions:
            layers = self._description.layers
            rows = rows[:, :dimensions]
            if layers and layers[-1].module.kind == "Normalize":
                rows = functional.normalize(rows, dim=-1)
        if not rows.isfinite().all():
            raise UserError(f"{self._description.name} gave numbers that are not finite.", "Try `--quantization fp32`.")
        return rows.tolist()
