"""The arrays that hold a model's state. Which block or slot holds what is the scheduler's business."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from llama_wizard import footprint
from llama_wizard.architecture.mixers import Mixer
from llama_wizard.footprint import StateArray
from llama_wizard.providers.reference.model.weights import Array
from llama_wizard.schemes import CacheFormat
from llama_wizard.state import Capacity, Kind

Allocate = Callable[[tuple[int, ...], CacheFormat], Array]  # zeros


class Storage:
    """The KV cache and the recurrent state of some layers, given by their numbers."""

    def __init__(
        self, mixers: Mapping[int, Mixer], capacity: Capacity, format: CacheFormat, allocate: Allocate
    ) -> None:
        self.format = format
        self.layers: dict[int, dict[str, Array]] = {index: {} for index in mixers}  # each layer's arrays, by name
        alike: dict[StateArray, list[int]] = defaultdict(list)
        for index, mixer in mixers.items():
            for array in footprint.state_arrays(mixer, format):
                alike[array].append(index)
        # Layers of one shape share an allocation, so that a card copies a block of all of them in one launch.
        self._stacks: list[tuple[Kind, Array]] = []
        for array, indices in alike.items():
            stack = allocate((len(indices), footprint.entries_of(array.kind, capacity), *array.shape), array.format)
            self._stacks.append((array.kind, stack))
            for place, index in enumerate(indices):
                self.layers[index][array.name] = stack[place]

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for _, stack in self._stacks)

    def _copy(self, kind: Kind, source: int, target: int) -> None:
        for own_kind, stack in self._stacks:
            if own_kind is kind:
                stack[:, target] = stack[:, source]

    def copy_block(self, source: int, target: int) -> None:
        self._copy(Kind.PAGES, source, target)

    def copy_window_block(self, source: int, target: int) -> None:
        self._copy(Kind.WINDOW, source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._copy(Kind.RECURRENT, source, target)
