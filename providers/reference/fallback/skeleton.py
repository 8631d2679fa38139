"""Asks transformers what a model is made of, without any weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from llama_wizard.checkpoint import read_config
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.reference.fallback.known import require_among

_ROUTERS = ("gate", "router")  # they are tiny, and their rounding would send tokens to other experts


def require_known(name: str, folder: Path, trust_remote_code: bool) -> None:
    require_among(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, name, read_config(folder, name), trust_remote_code)


@contextmanager
def asking_transformers(name: str) -> Iterator[None]:
    """Its reports are replaced by ours, and its failures named as its own."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model's code raises what it likes
        raise BadInputError(
            f"transformers can't run {name}: {type(error).__name__}: {' '.join(str(error).split())[:400]}",
            "Check its config.json, and that the packages which it needs are installed.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def build_skeleton(name: str, folder: Path, trust_remote_code: bool, vocab_size: int | None = None) -> Any:
    """The model on the meta device."""
    require_known(name, folder, trust_remote_code)
    auto_model: Any = transformers.AutoModelForCausalLM
    with asking_transformers(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if vocab_size:  # an adapter has resized the vocabulary
            config.get_text_config().vocab_size = vocab_size
        for part in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config"):  # we read those weights ourselves
                vars(part).pop(key, None)
        # A config may name a kernel that is not installed, or one on the Hub, which would be fetched and run.
        config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
        config._experts_implementation = None
        with torch.device("meta"):
            return auto_model.from_config(config, trust_remote_code=trust_remote_code)


def linear_layers(model: Any) -> dict[str, Any]:
    """Those that we can stand in for. A subclass may compute something else."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and name.rpartition(".")[2] not in _ROUTERS
    }


def weight_of(module: Any) -> torch.Tensor:
    """[outputs, inputs], which GPT-2's layers hold transposed."""
    weight: torch.Tensor = module.weight.detach()
    return weight.t() if isinstance(module, Conv1D) else weight
