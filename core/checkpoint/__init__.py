"""What a checkpoint holds, found without torch: its container, tensors and quantization."""

from llama_wizard.checkpoint.containers import (
    INDEX_FILE,
    WHOLE_FILE,
    is_model_folder,
    read_config,
    read_headers,
    shard_names,
    weight_files,
    weight_names,
)
from llama_wizard.checkpoint.stored import FETCH_AGAIN, FLOAT_FORMATS, StoredTensor, parse_header, stored_format

__all__ = [
    "FETCH_AGAIN",
    "FLOAT_FORMATS",
    "INDEX_FILE",
    "WHOLE_FILE",
    "StoredTensor",
    "is_model_folder",
    "parse_header",
    "read_config",
    "read_headers",
    "shard_names",
    "stored_format",
    "weight_files",
    "weight_names",
]
