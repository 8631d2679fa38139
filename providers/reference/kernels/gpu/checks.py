"""What a self-check found."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import OutOfMemoryError, Tensor

from llama_wizard.units import counted

_ALL = slice(None)


@dataclass(frozen=True)
class Check:
    """One kernel's result on one device."""

    device: str
    kernel: str
    passed: bool
    detail: str

    @property
    def warning(self) -> str:
        """What to tell the user if it failed."""
        return (
            f"{self.kernel} failed its self-check on {self.device}: {self.detail}. "
            "The next best takes its place, which is slower. `llama doctor` lists every kernel."
        )


def describe_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # Triton's compiler quotes the source first, and says what is wrong last.
    line = lines[-1] if "Compil" in type(error).__name__ else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}"


class Findings:
    """For each kernel, its first fault, or else its largest error."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._errors: dict[str, list[float]] = {}
        self._faults: dict[str, str] = {}

    def agrees(
        self, kernel: str, run: Callable[[], Tensor], expected: Tensor, tolerance: float, rows: slice = _ALL
    ) -> bool:
        """`tolerance` is a share of each row's largest value. `expected` has only these `rows` of the result."""
        try:
            error = float(((run()[rows] - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)).max())
        except OutOfMemoryError:  # no fault of the kernel's, and its stand-in would need more
            raise
        except Exception as failure:  # a compiler, a driver or a kernel may raise anything
            self._errors.setdefault(kernel, [])
            self._faults.setdefault(kernel, describe_error(failure))
            return False
        self._errors.setdefault(kernel, []).append(error)
        if not error <= tolerance:
            self._faults.setdefault(kernel, f"its results are off by {error:.1%}")
        return error <= tolerance

    def checks(self) -> list[Check]:
        return [
            Check(
                self._device,
                kernel,
                kernel not in self._faults,
                self._faults.get(kernel) or f"within {max(errors):.2%} in {counted(len(errors), 'trial')}",
            )
            for kernel, errors in self._errors.items()
        ]
