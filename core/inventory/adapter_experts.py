"""Shares out the LoRA factors that PEFT trains for all of a layer's experts at once (`target_parameters`).

transformers stacks the experts into `gate_up_proj` and `down_proj`. A checkpoint may hold them stacked or one by one.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from llama_wizard.checkpoint.adapter import is_target_parameter
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.checkpoint.values import Values
from llama_wizard.inventory.adapter_parts import WRONG_BASE, ExpertCut, Part, Role, canonical
from llama_wizard.inventory.experts import MODULE_SPELLINGS
from llama_wizard.inventory.fused_experts import fused_weight

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
# One expert's modules in a checkpoint, in the order of their rows in the stack.
_SPELLINGS = {_GATE_UP: [names[:-1] for names in MODULE_SPELLINGS], _DOWN: [names[-1:] for names in MODULE_SPELLINGS]}
_GRANITE_STACKS = {_GATE_UP: "input_linear", _DOWN: "output_linear"}
_ALL = slice(None)


class ExpertFactors:
    """`modules` maps the canonical name of each of the model's modules to its name in `tensors`."""

    def __init__(
        self, config: Values, modules: dict[str, str], tensors: dict[str, StoredTensor], interleaved: bool
    ) -> None:
        """With `interleaved`, the rows of the gate and of the up projection alternate in transformers' stack."""
        self._config = config
        self._modules = modules
        self._tensors = tensors
        self._interleaved = interleaved

    def _stack(self, experts: str, parameter: str) -> tuple[str, StoredTensor] | None:
        """The name that the stack's tensors start with, and the one that holds its weights."""
        granite = experts.removesuffix("experts") + _GRANITE_STACKS[parameter]
        names = (
            f"{self._modules.get(experts)}.{parameter}",
            self._modules.get(f"{experts}.{parameter}"),
            self._modules.get(granite),
        )
        stacks = ((name, fused_weight(self._tensors, name)) for name in names if name)
        return next(((name, weight) for name, weight in stacks if weight and len(weight.shape) >= 3), None)

    def _rows(self, factor: StoredTensor, place: int, modules: int) -> slice:
        """The rows of lora_B that belong to one of an expert's modules."""
        rows = factor.shape[0] // modules
        return slice(place, None, modules) if self._interleaved else slice(place * rows, (place + 1) * rows)

    def _cuts(self, factor: StoredTensor, experts: str, parameter: str) -> dict[str, ExpertCut]:
        """By the model's name for each weight that the factor changes. `outputs` applies to lora_B."""
        gate_up, down = self._stack(experts, _GATE_UP), self._stack(experts, _DOWN)
        if gate_up and down:
            name, weight = gate_up if parameter == _GATE_UP else down
            total = weight.shape[0]
            if weight.dtype not in FLOAT_FORMATS:  # a quantized stack is decoded and merged one expert at a time
                return {f"{name}.{expert}.weight": ExpertCut(factor, total, expert, _ALL) for expert in range(total)}
            is_transposed = gate_up[1].shape[2] == 2 * down[1].shape[1]
            return {weight.name: ExpertCut(factor, total, _ALL, _ALL, is_transposed)}
        cuts = {}
        for spelling in _SPELLINGS[parameter]:
            total = next(expert for expert in count() if f"{experts}.{expert}.{spelling[0]}" not in self._modules)
            for expert in range(total):
                for place, module in enumerate(spelling):
                    stored = self._modules.get(f"{experts}.{expert}.{module}")
                    cuts[f"{stored}.weight"] = ExpertCut(
                        factor, total, expert, self._rows(factor, place, len(spelling))
                    )
        return cuts

    def split(self, factor: StoredTensor, module: str, role: Role) -> Iterator[tuple[str, Part]]:
        """Each weight that one factor changes, with its share of the factor."""
        # With both stacks targeted, PEFT's wrapper for down_proj holds the other one as its base layer.
        is_down = ".base_layer." not in factor.name and is_target_parameter(self._config, f"{module}.{_DOWN}")
        parameter = _DOWN if is_down else _GATE_UP
        is_matrix = len(factor.shape) == 2 and factor.dtype in FLOAT_FORMATS
        if not is_matrix or not (cuts := self._cuts(factor, canonical(module), parameter)):
            raise factor.refuse("has no place in the model", WRONG_BASE)
        for name, cut in cuts.items():
            ranks = factor.shape[0 if role == "A" else 1]
            if not cut.count or ranks % cut.count:
                raise factor.refuse(f"can't be shared among {cut.count} experts", WRONG_BASE)
            rank = ranks // cut.count
            stack = (cut.count,) if cut.expert == _ALL else ()
            share = (rank, factor.shape[1]) if role == "A" else (len(range(factor.shape[0])[cut.outputs]), rank)
            yield name, Part(replace(factor, shape=(*stack, *share)), f"{module}.{parameter}", cut)
