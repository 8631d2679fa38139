"""The weights that a spec calls for. The inventory, the loader and the memory sums all work from these lists.

Each part has a role, by which the decoder asks for it, and the names that a checkpoint stores it under.
"""

from dataclasses import dataclass

RowOrder = tuple[range, ...]  # the stored rows, in the order that the decoder wants them


@dataclass(frozen=True)
class Module:
    """One linear layer of a checkpoint."""

    name: str
    rows: int
    row_order: RowOrder | None = None
    role: str | None = None  # if the choice of its scheme tells it from the rest of its product


@dataclass(frozen=True)
class MatrixPart:
    """One matrix product: linear layers that read the same input, joined by rows."""

    role: str
    modules: tuple[Module, ...]
    columns: int
    has_bias: bool = False
    is_sensitive: bool = False  # tiny, and its rounding would change decisions, as a router's would: never quantized

    @property
    def rows(self) -> int:
        return sum(module.rows for module in self.modules)


@dataclass(frozen=True)
class ExpertsPart:
    """The same matrix product in each of a layer's experts."""

    role: str
    count: int
    active: int  # how many of them one token reads
    matrices: int  # 2 for a gate and the projection that it multiplies, otherwise 1
    rows: int  # of each matrix
    columns: int
    has_bias: bool


@dataclass(frozen=True)
class NormPart:
    """A norm's weight, and its bias if the model uses layer norms."""

    role: str
    tensor: str  # the weight's name
    width: int
    from_zero: bool | None = None  # whether the weight is stored less one; None is as the model's other norms
    factor: float = 1.0  # folded into the weight


@dataclass(frozen=True)
class VectorPart:
    """Any other small tensor, held in float32."""

    role: str
    tensor: str
    shape: tuple[int, ...]


Part = MatrixPart | ExpertsPart | NormPart | VectorPart


def single(role: str, name: str, rows: int, columns: int, has_bias: bool = False) -> MatrixPart:
    return MatrixPart(role, (Module(name, rows),), columns, has_bias)


def regrouped(groups: int, sizes: list[int]) -> RowOrder:
    """For rows stored as `groups` runs of pieces of these sizes: every first piece, then every second, and so on."""
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return tuple(
        range(group * sum(sizes) + start, group * sum(sizes) + start + size)
        for start, size in zip(starts, sizes, strict=True)
        for group in range(groups)
    )
