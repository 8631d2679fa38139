"""The type that an encoder's weights are held in, and an estimate of the memory that it takes."""

from dataclasses import dataclass

from llama_wizard import checkpoint, hub
from llama_wizard.providers.reference.encoders.description import BATCH_TOKENS, EncoderDescription, size_in

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
_STORED = {"bfloat16": "bf16", "float16": "fp16"}
_PROCESS_BYTES = 600 * 2**20  # Python with torch and transformers


def _stored_type(description: EncoderDescription) -> str:
    return _STORED.get(str(description.config.get("dtype") or description.config.get("torch_dtype")), "fp32")


def weight_type(description: EncoderDescription, quantization: str, device: str) -> str:
    """Encoders are not quantized. Unless told otherwise a CPU takes fp32, since most are slow in 16 bits."""
    if quantization in _BYTES:
        return quantization
    return "fp32" if device == "cpu" and quantization != "none" else _stored_type(description)


@dataclass(frozen=True)
class EncoderNeed:
    """The bytes that an encoder takes on its device, and on disk."""

    weights_bytes: int
    activations_bytes: int
    download_bytes: int
    overhead_bytes: int = _PROCESS_BYTES

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.activations_bytes + self.overhead_bytes


def _ask_size(model: str, commit: str, name: str) -> int:
    """A mirror's listing may have no sizes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    return hub.retrying(lambda: get_hf_file_metadata(hf_hub_url(model, name, revision=commit))).size or 0


def _file_sizes(description: EncoderDescription, revision: str | None) -> tuple[int, int]:
    """The size of the weights' files, and how much of that is left to download."""
    model, folder = description.name, description.folder
    if hub.find_on_disk(model, revision):
        checkpoint.read_headers(folder)  # says what is wrong with a missing or damaged file
        return sum(file.stat().st_size for file in checkpoint.weight_files(folder) if file.exists()), 0
    with hub.talking_to_hub(model, revision):
        listed = hub.list_files(model, revision)
        names = checkpoint.weight_names(listed)
        if names[0].endswith(".json"):
            names = checkpoint.shard_names(hub.fetch_file(model, folder, names[0]))
        sizes = {name: listed.get(name) or _ask_size(model, folder.name, name) for name in names}
    return sum(sizes.values()), sum(size for name, size in sizes.items() if not (folder / name).exists())


def estimate(description: EncoderDescription, revision: str | None, dtype: str, max_seq_len: int) -> EncoderNeed:
    stored, missing = _file_sizes(description, revision)
    hidden = size_in(description.config, "hidden_size", "d_model", "dim", "n_embd") or 1024
    inner = size_in(description.config, "intermediate_size", "d_ff", "hidden_dim") or 4 * hidden
    # Only one layer's rows are alive at a time: those of attention and the residual, and those of a gated MLP.
    activations = max(BATCH_TOKENS, max_seq_len) * (8 * hidden + 3 * inner) * _BYTES[dtype]
    return EncoderNeed(stored * _BYTES[dtype] // _BYTES[_stored_type(description)], activations, missing)
