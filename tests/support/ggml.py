"""Random tensors in GGUF's quantized types."""

import numpy as np

from llama_wizard.ggml_types import BY_NAME
from llama_wizard.providers.reference.model.ggml_blocks import matrix_of

# Where each type's block keeps its fp16 scales. Any bytes at all are valid in its other places.
FP16_PLACES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "IQ4_NL": [0],
    "MXFP4": [],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_XS": [0],
}
QUANTIZED_TYPES = list(FP16_PLACES)
# One type for each way of multiplying that no other source of weights has.
OWN_KERNEL_TYPES = ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]


def random_blocks(name, rows, columns, seed=0):
    """As uint8 [rows, bytes of a row]."""
    type, generator = BY_NAME[name], np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (rows * columns // type.block_size, type.block_bytes), np.uint8)
    for place in FP16_PLACES[name]:
        scales = generator.uniform(2e-4, 1e-3, (len(blocks), 1)) * generator.choice([-1, 1], (len(blocks), 1))
        blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = generator.integers(118, 124, len(blocks))
    return blocks.reshape(rows, -1)


def random_ggml_matrix(name, rows, columns, seed=0):
    return matrix_of(BY_NAME[name], random_blocks(name, rows, columns, seed))
