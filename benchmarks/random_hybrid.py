"""`python -m benchmarks.random_hybrid FOLDER` saves a Qwen3.5-shaped model, for `benchmarks.compare --model FOLDER`.

It has the 4B model's widths and a quarter of its layers, with random weights. Speed does not depend on their values.
"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.names import SMALL_MODEL
from llama_wizard import hub
from llama_wizard.architecture import read_spec
from llama_wizard.model_names import catalogue_entry

LAYERS = 8


def save(folder: Path) -> None:
    entry, source = catalogue_entry("Qwen/Qwen3.5-4B"), hub.fetch(SMALL_MODEL)
    assert entry is not None
    sizes = {key: value for key, value in entry.config.get("text_config", entry.config).items() if key != "model_type"}
    # The peers' converter must know the tokenizer, so it is a real one, which downloads without a login.
    sizes |= {"num_hidden_layers": LAYERS, "layer_types": None, "vocab_size": read_spec(source, SMALL_MODEL).vocab_size}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
