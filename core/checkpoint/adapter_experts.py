"""Shares out the LoRA factors that PEFT trains for all of a layer's experts at once (`target_parameters`).

transformers stacks the experts into `gate_up_proj` and `down_proj`. A checkpoint may hold them stacked or one by one.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from llama_wizard.checkpoint.adapter import is_target_parameter
from llama_wizard.checkpoint.adapter_parts import WRONG_BASE, ExpertCut, Part, Role, canonical
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.checkpoint.values import Values

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
# One expert's modules in a checkpoint, in the order of their rows in the stack. Mixtral has the second spelling.
_SPELLINGS = {_GATE_UP: (("gate_proj", "up_proj"), ("w1", "w3")), _DOWN: (("down_proj",), ("w2",))}
_GRANITE_STACKS = {_GATE_UP: "input_linear", _DOWN: "output_linear"}
_ALL = slice(None)


class ExpertFactors:
    """`modules` maps the canonical name of each of the model's modules to its name in `tensors`."""

    def __init__(self, config: Values, modules: dict[str, str], tensors: dict[str, StoredTensor]) -> None:
        self._config = config
        self._modules = modules
        self._tensors = tensors

    def _stack(self, experts: str, parameter: str) -> StoredTensor | None:
        granite = experts.removesuffix("experts") + _GRANITE_STACKS[parameter]
        names = (f"{self._modules.get(experts)}.{parameter}", f"{self._modules.get(granite)}.weight")
        stacks = (self._tensors[name] for name in names if name in self._tensors)
        return next((stack for stack in stacks if len(stack.shape) == 3), None)

    def _cuts(self, factor: StoredTensor, experts: str, parameter: str) -> dict[str, ExpertCut]:
        """By the model's name for each weight that the factor changes. `outputs` applies to lora_B."""
        gate_up, down = self._stack(experts, _GATE_UP), self._stack(experts, _DOWN)
        if gate_up and down:
            stack = gate_up if parameter == _GATE_UP else down
            is_transposed = gate_up.shape[2] == 2 * down.shape[1]
            return {stack.name: ExpertCut(factor, stack.shape[0], _ALL, _ALL, is_transposed)}
        cuts = {}
        for spelling in _SPELLINGS[parameter]:
            total = next(expert for expert in count() if f"{experts}.{expert}.{spelling[0]}" not in self._modules)
            rows = factor.shape[0] // len(spelling)
            for expert in range(total):
                for place, module in enumerate(spelling):
                    stored = self._modules.get(f"{experts}.{expert}.{module}")
                    cuts[f"{stored}.weight"] = ExpertCut(factor, total, expert, slice(place * rows, (place + 1) * rows))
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
