"""The settings shared by the providers that load a checkpoint themselves: reference, ray and vllm."""

import re
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_serializer, model_validator

from llama_wizard import hub
from llama_wizard.architecture import ModelSpec, read_spec, spec_from
from llama_wizard.architecture.foreign import has_own_code
from llama_wizard.checkpoint import read_config
from llama_wizard.checkpoint.adapter import read_adapter_config
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, ModelName, Text, keyword, one_of
from llama_wizard.providers.protocol import ProviderConfig, Reporter
from llama_wizard.providers.quantization import AutoQuantization, Quantization
from llama_wizard.providers.reference.model.shares import MOST_RANKS
from llama_wizard.suggest import advise

DEFAULT_CONTEXT = 4096
_LARGEST_BATCH = 4096
_BATCH_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "integer", "minimum": 1, "maximum": _LARGEST_BATCH}, {"type": "null"}]}
)


def _device(value: object) -> str:
    device = {"gpu": "cuda", "metal": "mps"}.get(keyword(value), keyword(value))
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", device):
        raise ValueError(f"{value!r} is not a device. {advise(device, ['auto', 'cpu', 'cuda', 'cuda:N', 'mps'])}")
    return device


class LocalModelConfig(ProviderConfig):
    """A checkpoint, and how to run it. Each subclass adds the rules of its engine."""

    quantization: Quantization = Field(
        default_factory=AutoQuantization,
        description="How weights are stored. fp8 and int8 halve memory, and int8 is the more exact.",
    )
    torch_seed: Annotated[Annotated[int, Field(ge=0, lt=2**64), WHOLE] | None, OPTIONAL] = Field(
        None, description="A number that makes sampling repeatable, or none."
    )
    max_seq_len: Annotated[Annotated[int, Field(ge=2, le=2**24), WHOLE] | None, OPTIONAL] = Field(
        None, description="The most tokens of prompt and answer together, such as 4096 or 8k."
    )
    max_batch_size: Annotated[int, Field(ge=1, le=_LARGEST_BATCH), WHOLE, _BATCH_SCHEMA] = Field(
        1, description="How many requests are answered at once. auto, the default, is 1 to chat and 4 to serve."
    )
    device: Annotated[str, BeforeValidator(_device)] = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    kv_cache_dtype: Annotated[
        Literal["auto", "fp16", "bf16", "fp8"],
        one_of("auto", "fp16", "bf16", "fp8", float16="fp16", bfloat16="bf16", e4m3="fp8", fp8_e4m3="fp8"),
    ] = Field("auto", description="auto, fp16, bf16 or fp8. fp8 halves the cache and is less exact.")
    revision: Annotated[Text | None, OPTIONAL] = Field(None, description="A Hub branch, tag or commit.")
    adapter: Annotated[ModelName | None, OPTIONAL] = Field(
        None, description="A PEFT LoRA adapter, as a folder or a Hub id, to merge before quantizing."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code in the model's repository.")
    speculation: Annotated[
        Literal["auto", "none"], one_of("auto", "none", on="auto", true="auto", off="none", false="none")
    ] = Field("auto", description="auto uses speculative decoding when that is faster; none never does.")
    draft_model: Annotated[ModelName | None, OPTIONAL] = Field(
        None, description="A small model with the same vocabulary, for speculative decoding."
    )
    threads: Annotated[Annotated[int, Field(ge=1, le=256), WHOLE] | None, OPTIONAL] = Field(
        None, description="CPU threads, or none for one on each usable core."
    )
    tensor_parallel_size: Annotated[int, Field(ge=1, le=MOST_RANKS), WHOLE] = Field(
        1, description="How many GPUs, or CPU processes, each hold a slice of the model."
    )

    @model_validator(mode="before")
    @classmethod
    def _auto_batch_size_is_not_given(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {
            key: value for key, value in data.items() if (keyword(key), keyword(value)) != ("max_batch_size", "auto")
        }

    @property
    def has_batch_size(self) -> bool:
        """Whether max_batch_size was given. A server that was given none answers several requests at once."""
        return "max_batch_size" in self.model_fields_set

    @field_serializer("max_batch_size")
    def _batch_size_if_given(self, size: int) -> int | None:
        return size if self.has_batch_size else None

    @model_validator(mode="after")
    def _draft_needs_speculation(self) -> Self:
        if self.draft_model and self.speculation == "none":
            raise ValueError("draft_model does nothing while speculation is none. Remove one of the two.")
        return self

    @model_validator(mode="after")
    def _can_be_split(self) -> Self:
        self._check_parallel_settings()
        try:
            if self.ranks > 1 and (spec := self._spec_at_hand()):
                self.check_split(spec)
        except BadInputError as error:
            raise ValueError(str(error)) from error
        return self

    @property
    def ranks(self) -> int:
        """How many GPUs, or CPU processes, share one copy of the model."""
        return self.tensor_parallel_size

    @abstractmethod
    def _check_parallel_settings(self) -> None:
        """Raises ValueError if the parallel sizes conflict with the other settings."""

    @abstractmethod
    def check_split(self, spec: ModelSpec) -> None:
        """Raises BadInputError if this model can't be divided among the ranks."""

    def _spec_at_hand(self) -> ModelSpec | None:
        """From the disk or the catalogue, never the network. `check` reports a model that is unknown or damaged."""
        with suppress(UserError):
            if folder := hub.find_on_disk(self.model, self.revision):
                return read_spec(folder, self.model)
        return spec_from(entry.config, entry.id) if (entry := catalogue_entry(self.model)) else None

    def length_within(self, context: int) -> int:
        """The max_seq_len to use for a model with this context. Refuses one that is set longer."""
        if self.max_seq_len and self.max_seq_len > context:
            raise BadInputError(
                f"max_seq_len is {self.max_seq_len}, but the context of {self.model} is {context} tokens.",
                f"Set max_seq_len to {context} or less.",
            )
        return self.max_seq_len or min(DEFAULT_CONTEXT, context)

    def context_length(self, folder: Path) -> int:
        return self.length_for(read_spec(folder, self.model))

    def length_for(self, spec: ModelSpec) -> int:
        """The max_seq_len to use. Left unset, it stays where the rotary embedding is as it was trained."""
        length = self.length_within(spec.context)
        return length if self.max_seq_len else min(length, spec.short_context)

    def download(self, reporter: Reporter) -> None:
        self.check()
        if self.adapter:
            read_adapter_config(hub.fetch_adapter(self.adapter, reporter.progress))
        folder = hub.fetch(self.model, self.revision, reporter.progress)
        if self.trust_remote_code and has_own_code(read_config(folder, self.model)):
            hub.fetch_code(self.model, folder, reporter.progress)
        if self.draft_model:
            hub.fetch(self.draft_model, progress=reporter.progress)
