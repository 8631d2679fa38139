"""The wizard's questions, as data. Their help lines come from the configs' own fields."""

from dataclasses import dataclass

from llama_wizard.distributions.config import ENVIRONMENT_TYPES, Distribution
from llama_wizard.distributions.environments import unavailable_reason
from llama_wizard.model_names import catalogue
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.server.config import ServerConfig
from llama_wizard.wizard.prompters import Option


@dataclass(frozen=True)
class Question:
    key: str
    options: tuple[Option, ...] = ()

    @property
    def help(self) -> str:
        fields = {**Distribution.model_fields, **ReferenceConfig.model_fields, **ServerConfig.model_fields}
        return fields[self.key].description or ""


def _words(*values: str) -> tuple[Option, ...]:
    return tuple(map(Option, values))


MAIN = (
    Question("model", tuple(Option(entry.id, "gated" if entry.gated else "") for entry in catalogue())),
    Question(
        "quantization",
        (
            Option("fp8", "half the memory, fastest 8-bit"),
            Option("int8", "half the memory, closest to the original"),
            Option("int4", "a third of the memory, clearly less exact"),
            Option("none", "as the model is stored"),
            *_words("bf16", "fp16", "fp32", "fp8_tensor", "fp8_block", "fp8_e5m2", "auto"),
        ),
    ),
    Question("torch_seed"),
    Question("max_seq_len"),
    Question("max_batch_size"),
)
GENERAL = (
    Question("name"),
    Question("environment", tuple(Option(kind, unavailable=unavailable_reason(kind)) for kind in ENVIRONMENT_TYPES)),
)
ADVANCED = (
    Question("device", _words("auto", "cpu", "cuda", "mps")),
    Question("kv_cache_dtype", _words("auto", "fp16", "bf16", "fp8")),
    Question("revision"),
    Question("speculation", _words("auto", "none")),
    Question("draft_model"),
    Question("threads"),
    Question("host"),
    Question("port"),
    Question("api_key"),
)
BY_KEY = {question.key: question for question in (*MAIN, *GENERAL, *ADVANCED)}
