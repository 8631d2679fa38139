"""The reference provider's settings. Reading them imports no torch."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llama_wizard import hub
from llama_wizard.architecture import ModelSpec, read_spec
from llama_wizard.checkpoint.adapter import read_adapter_config
from llama_wizard.encoder_files import Task
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, keyword
from llama_wizard.providers.local_model import DEFAULT_CONTEXT, LocalModelConfig
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.encoders.description import EncoderDescription
from llama_wizard.providers.reference.model.decision import OffloadSetting
from llama_wizard.providers.reference.model.offload import require_offloadable
from llama_wizard.providers.reference.model.shares import require_divisible
from llama_wizard.schemes import CacheFormat
from llama_wizard.units import parse_integer

__all__ = ["DEFAULT_CONTEXT", "EngineConfig", "ReferenceConfig"]


def _offload(value: object) -> object:
    """YAML reads `off` and `on` as booleans."""
    words = {"off": "none", "false": "none", "on": "auto", "true": "auto"}
    if (word := words.get(keyword(value), keyword(value))) in ("auto", "none", "experts"):
        return word
    with suppress(ValueError):
        if (layers := parse_integer(value)) >= 0:
            return layers or "none"
    raise ValueError(f"{value!r} is not valid. Give auto, none, experts, or how many layers run on the CPU.")


class EngineConfig(LocalModelConfig):
    """The bundled engine's settings and rules, whether it runs in this process or in Ray's replicas."""

    kv_cache_tokens: Annotated[Annotated[int, Field(ge=2, le=2**30), WHOLE] | None, OPTIONAL] = Field(
        None, description="The size of the KV cache that all requests share, such as 64k. With none, each has its own."
    )
    offload: Annotated[OffloadSetting, BeforeValidator(_offload)] = Field(
        "auto",
        description="What runs on the CPU beside a GPU: none, experts, or a number of layers. "
        "auto chooses, if the weights are too large for the GPU.",
    )

    @property
    def asks_for_offload(self) -> bool:
        return self.offload not in ("auto", "none")

    @model_validator(mode="after")
    def _cache_holds_one_context(self) -> Self:
        if self.kv_cache_tokens and self.max_seq_len and self.max_seq_len > self.kv_cache_tokens:
            raise ValueError(
                f"kv_cache_tokens is {self.kv_cache_tokens}, too few for one request of max_seq_len "
                f"({self.max_seq_len}). Raise it, or lower max_seq_len."
            )
        return self

    def length_within(self, context: int) -> int:
        length = super().length_within(context)
        return min(length, self.kv_cache_tokens or length)

    def _check_parallel_settings(self) -> None:
        if self.ranks > 1 and self.device == "mps":
            raise ValueError("An Apple GPU is one device. Set tensor_parallel_size to 1, or device to cpu.")
        if self.ranks > 1 and self.trust_remote_code:
            raise ValueError("A model's own code can't be split. Remove trust_remote_code or tensor_parallel_size.")
        if self.ranks > 1 and self.asks_for_offload:
            raise ValueError("A model that is split can't also be offloaded. Remove offload or tensor_parallel_size.")

    def check_split(self, spec: ModelSpec) -> None:
        require_divisible(self.model, spec, self.tensor_parallel_size)

    def kv_cache_format(self) -> CacheFormat | None:
        if self.kv_cache_dtype == "auto":
            return None
        return "e4m3" if self.kv_cache_dtype == "fp8" else self.kv_cache_dtype

    def check(self) -> None:
        if entry := catalogue_entry(self.model):
            self.length_within(entry.context)
        folder = hub.fetch_config(self.model, self.revision)
        if task := hub.find_task(self.model, self.revision):
            raise BadInputError(
                f"{self.model} is a model to {task} with, which {self.type} can't serve.", "Use `--provider reference`."
            )
        spec = take_inventory(folder, self.model, {}).spec  # which refuses a quantization that we don't read
        self.length_for(spec)
        self.check_split(spec)
        require_offloadable(self.model, spec, self.offload)
        if self.adapter and (adapter := hub.find_adapter(self.adapter)):
            read_adapter_config(adapter)
        if self.draft_model:
            with suppress(hub.ModelUnreachableError):
                read_spec(hub.fetch_config(self.draft_model), self.draft_model)


class ReferenceConfig(EngineConfig):
    """The settings of the reference provider, which runs the bundled engine in this process."""

    type: Literal["reference"] = "reference"

    @property
    def task(self) -> Task | None:
        """Whether the model embeds or reranks. None, too, until its config is on disk."""
        return hub.find_task(self.model, self.revision)

    def encoder(self) -> EncoderDescription | None:
        """None for a model that generates text. It downloads the model's config if that is missing."""
        if not (task := hub.fetch_task(self.model, self.revision)):
            return None
        given = {"adapter": self.adapter, "draft_model": self.draft_model, "tensor_parallel_size": self.ranks > 1}
        given["offload"] = self.asks_for_offload
        if setting := next((name for name, value in given.items() if value), None):
            problem = f"{setting} is for models that generate text, and {self.model} is one to {task} with."
            raise BadInputError(problem, f"Remove {setting}.")
        description = EncoderDescription(self.model, hub.fetch_config(self.model, self.revision), task)
        self.encoder_length(description)
        return description

    def encoder_length(self, description: EncoderDescription) -> int:
        """The max_seq_len to use. Refuses one that is set longer than the model can read."""
        return self.length_within(description.context) if self.max_seq_len else description.usual_length

    def check(self) -> None:
        if not self.encoder():
            super().check()

    def download(self, reporter: Reporter) -> None:
        super().download(reporter)
        if self.trust_remote_code and (description := self.encoder()) and "auto_map" in description.config:
            hub.fetch_code(self.model, description.folder, reporter.progress)

    @classmethod
    def of(cls, config: LocalModelConfig, **changes: Any) -> "ReferenceConfig":
        """Takes the settings that another provider's config shares with this one. They are not validated again."""
        shared = (cls.model_fields.keys() & type(config).model_fields.keys()) - {"type"}
        return cls.model_construct(**{name: getattr(config, name) for name in shared} | changes)
