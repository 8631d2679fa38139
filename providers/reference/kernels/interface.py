"""What a device's kernels offer to the loader."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.forward import FetchLogits, FetchScores, Prepare, Sample
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.rope import Floats
from llama_wizard.providers.reference.model.weights import Array
from llama_wizard.schemes import CacheFormat, Scheme

if TYPE_CHECKING:  # a start from cached weights packs nothing, and must not load torch
    from torch import Tensor

    from llama_wizard.providers.reference.model.matrix import Matrix


class RunStage(Protocol):
    def __call__(self, batch: Batch, rows: Floats | None = None) -> Floats:
        """Rows in and rows out. The result is valid until the next call.

        A stage that starts at the first layer takes no rows, and looks the tokens up. One that has the head gives
        logits for the batch's output rows, and any other gives every token's hidden state.
        """


@dataclass(frozen=True)
class Compiled:
    """A stage that is ready to run. The others are as in `Runnable`."""

    run: RunStage
    sample: Sample | None = None
    fetch_logits: FetchLogits | None = None
    fetch_scores: FetchScores | None = None
    prepare: Prepare | None = None


class Backend(Protocol):
    """One device's kernels, and the form in which they hold arrays."""

    @property
    def device(self) -> str: ...

    @property
    def layout(self) -> str | None:
        """Names the packed form, if it is numpy arrays that can be cached on disk and mapped."""

    def kernel_name(self, scheme: Scheme) -> str: ...

    def pack(self, matrix: "Matrix") -> dict[str, Array]: ...

    def keep_table(self, table: "Tensor") -> Array:
        """An embedding table, which stays in host memory and in its stored precision."""

    def upload(self, values: Floats) -> Array: ...

    def allocate(self, shape: tuple[int, ...], format: CacheFormat) -> Array:
        """Zeros. Raises MemoryError if there is no room."""

    def compile(self, model: Model, limits: Limits) -> Compiled:
        """The model's stage, for batches of up to `limits.max_step_tokens` rows."""
