"""`JOBS`: runs llama.cpp's own converter on many tiny models in one process.

JOBS is JSON: a list of [folder, output, the converter's options]. The converter knows only published tokenizers, so
each file gets one of 260 tokens instead. PYTHONPATH must have llama.cpp's source, and the gguf-py in it.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class


def write_vocabulary(model):
    tokens = json.loads((model.dir_model / "tokenizer.json").read_text())["model"]["vocab"]
    writer = model.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(tokens, key=tokens.get), "ab", "abc"])
    writer.add_token_merges(["a b", "ab c"])


# Left to itself, it has transformers read the config, which drops the keys that older models were published with.
ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
for folder, output, options in json.loads(sys.argv[1]):
    architecture = get_model_architecture(ModelBase.load_hparams(Path(folder), False), ModelType.TEXT)
    model_class = get_model_class(architecture)
    model_class.no_mtp = True
    with torch.inference_mode():
        model = model_class(Path(folder), gguf.LlamaFileType.ALL_F32, Path(output), eager=True, **options)
        model = getattr(model, "impl", model)  # Mistral 3's class only chooses another
        type(model).set_vocab = write_vocabulary
        model.write()
