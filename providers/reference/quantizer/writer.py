"""Streams a checkpoint, tensor by tensor, into the compressed-tensors layout."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard import hub, memory
from llama_wizard.checkpoint.claims import is_harmless
from llama_wizard.checkpoint.containers import CONFIG_FILE
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.hub import Progress
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.formats.sources import TORCH_TYPES
from llama_wizard.providers.reference.model.matrix import DTYPES, portable_scales, quantize
from llama_wizard.providers.reference.quantizer.calibration import Peaks
from llama_wizard.providers.reference.quantizer.description import describe
from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.providers.reference.quantizer.selection import Selection
from llama_wizard.providers.reference.quantizer.tensor_files import Named, write_tensors
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer, read_text_config
from llama_wizard.schemes import BITS, BLOCK_SIZE, Scheme

_EXTRAS_PER_MATRIX = 2  # its scales, and its shape or its input's scale


def _words(codes: Tensor, bits: int) -> Tensor:
    """Offset to be unsigned, and packed low bits first."""
    unsigned = pad(codes.view(torch.uint8) + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    return (unsigned if bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4).contiguous().view(torch.int32)


class Writer:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, selection: Selection) -> None:
        self._checkpoint, self._recipe, self._selection = checkpoint, recipe, selection
        self._dtype = DTYPES[checkpoint.inventory.stored]
        self._chosen = {each[0].weight.name: each for each in selection.chosen.values()}
        self._tensors = {name: each for name, each in checkpoint.source.tensors.items() if not is_harmless(name)}
        self._config = dict(checkpoint.config)
        self._own_head: StoredMatrix | None = None
        if (model := checkpoint.inventory.model) and checkpoint.spec.tied_head:
            self._tensors.pop(f"{model.head.name}.weight", None)
            if model.head.weight is not model.embedding or checkpoint.adapter:
                head, embedding = checkpoint.weight(model.head), checkpoint.values(model.embedding)
                if not torch.equal(head, embedding):
                    self._own_head, self._config["tie_word_embeddings"] = model.head, False

    def size(self) -> int:
        quantized = sum(memory.matrix_bytes(each.rows, each.columns, scheme) for each, scheme in self._chosen.values())
        plain = sum(tensor.size for name, tensor in self._tensors.items() if name not in self._chosen)
        return quantized + plain + (self._own_head.weight.size if self._own_head else 0)

    def _activation_scale(self, peak: float) -> Tensor:
        return portable_scales(torch.tensor([peak / torch.finfo(DTYPES["e4m3"]).max]), self._dtype)

    def _quantized(self, stored: StoredMatrix, scheme: Scheme, threads: Executor) -> Iterator[Named]:
        matrix = quantize(self._checkpoint.weight(stored), scheme, threads, self._dtype)
        assert matrix.scales is not None
        if scheme.is_fp8:
            yield f"{stored.name}.weight", matrix.codes.view(DTYPES[scheme.format])
        else:
            yield f"{stored.name}.weight_packed", _words(matrix.codes, BITS[scheme.format])
            yield f"{stored.name}.weight_shape", torch.tensor([stored.rows, stored.columns])
        distinct = {"tensor": matrix.scales[0], "block": matrix.scales[::BLOCK_SIZE]}
        yield f"{stored.name}.weight_scale", distinct.get(scheme.granularity, matrix.scales)

    def _stream(self, peaks: Peaks, threads: Executor, progress: Progress) -> Iterator[Named]:
        done, total = 0, sum(tensor.size for tensor in self._tensors.values())
        for name, tensor in self._tensors.items():
            progress("Quantizing", done, total)
            if name in self._chosen:
                stored, scheme = self._chosen[name]
                yield from self._quantized(stored, scheme, threads)
                if self._recipe.static_activations:
                    yield f"{stored.name}.input_scale", self._activation_scale(peaks.inputs[stored.name])
            else:
                yield name, self._checkpoint.values(tensor).to(TORCH_TYPES[tensor.dtype])
            done += tensor.size
        if self._own_head:
            yield f"{self._own_head.name}.weight", self._checkpoint.weight(self._own_head).to(self._dtype)
        for module, heads in peaks.attention.items():
            for letter, peak in zip("qkv", heads, strict=True):
                if self._recipe.query_scales if letter == "q" else self._recipe.kv_scales:
                    yield f"{module}.{letter}_scale", self._activation_scale(peak)
        progress("Quantizing", total, total)

    def _write_small_files(self, folder: Path) -> None:
        def write_json(filename: str, content: object) -> None:
            (folder / filename).write_text(json.dumps(content, indent=2) + "\n", "utf-8")

        source = self._checkpoint.folder
        code = [file.name for file in source.glob("*.py")] if "auto_map" in self._config else []
        for filename in (*hub.TEXT_FILES, *hub.OLDER_TOKENIZER_FILES, *hub.PROCESSOR_FILES, *code):
            if (source / filename).exists():
                shutil.copyfile(source / filename, folder / filename)
            elif filename == hub.TOKENIZER_FILE:
                (folder / filename).write_text(load_tokenizer(source).to_str(), "utf-8")
            elif implied := read_text_config(source, filename):
                write_json(filename, implied)
        dtype = str(self._dtype).removeprefix("torch.")
        dtypes = {key: dtype for key in ("dtype", "torch_dtype") if key in self._config} or {"dtype": dtype}
        description = describe(self._recipe, self._selection, self._checkpoint.spec.family)
        write_json(CONFIG_FILE, self._config | dtypes | {"quantization_config": description})

    def write(self, folder: Path, peaks: Peaks, threads: Executor, progress: Progress) -> None:
        like = [*self._tensors, "lm_head.weight", *list(self._chosen) * _EXTRAS_PER_MATRIX, *list(peaks.attention) * 3]
        write_tensors(folder, self._stream(peaks, threads, progress), like)
        self._write_small_files(folder)
