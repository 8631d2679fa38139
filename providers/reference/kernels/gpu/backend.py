"""The GPU back end. It keeps plain torch's layout, so that torch can stand in for any kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from llama_wizard.errors import MachineError
from llama_wizard.gpu_kernels import KERNEL_VARIABLE, kernel_names
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.kernels.gpu import products
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings, describe_error
from llama_wizard.providers.reference.kernels.gpu.lone_products import LoneProducts
from llama_wizard.providers.reference.kernels.gpu.ops import Kernels
from llama_wizard.providers.reference.kernels.gpu.precompiling import precompile
from llama_wizard.providers.reference.kernels.gpu.runner import Runner
from llama_wizard.providers.reference.kernels.gpu.self_check import SelfCheck
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.kernels.interface import Compiled
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.providers.reference.model.weights import Linear, Stage
from llama_wizard.schemes import Scheme

_TASK = "Compiling, tuning and checking GPU kernels"


class TritonBackend(TorchBackend):
    """Runs a model on the Triton kernels that pass their self-check on this card."""

    def __init__(
        self, card: Card, compute_dtype: torch.dtype, warn: Callable[[str], None], progress: Progress = ignore_progress
    ) -> None:
        super().__init__(card.device, compute_dtype)
        self._card, self._warn, self._progress = card, warn, progress
        self._kernels = Kernels()
        self._has_graphs = False
        self._lone_products = LoneProducts(card, warn)

    def kernel_name(self, scheme: Scheme) -> str:
        plain = super().kernel_name(scheme)
        if not self._kernels.tiles and scheme.is_quantized:  # nothing was compiled, so only `multiply` is used
            return " + ".join(dict.fromkeys(kernel_names(self._card.gpu, scheme)))
        tiles = [tile for product, tile in self._kernels.tiles.items() if product[0] == scheme]
        names = dict.fromkeys(products.kernel_of(scheme, tile) if tile else plain for tile in tiles)
        for (_, up, _), tile in self._kernels.mixtures.items():
            if up[0] == scheme:
                names[products.kernel_of(scheme, tile) if tile else plain] = None
        return " + ".join(names or [plain]) + (", CUDA graphs" if self._has_graphs else "")

    def pack(self, matrix: Matrix) -> dict[str, Tensor]:
        return {name: array.contiguous() for name, array in super().pack(matrix).items()}

    def multiply(self, x: Tensor, layer: Linear, is_head: bool = False) -> Tensor:
        result = self._lone_products.multiply(x, layer) if len(x) and layer.scheme.is_quantized else None
        return super().multiply(x, layer, is_head) if result is None else result

    def _precompile(self, model: Model, limits: Limits) -> None:
        if self._card.compiler_threads > 1:
            try:
                precompile(model, self._card, limits.max_step_tokens)
            except (AttributeError, TypeError) as error:  # another version of Triton
                self._warn(f"The GPU's kernels compile one at a time, which is slower: {describe_error(error)}.")

    @torch.inference_mode()
    def compile(self, model: Model, limits: Limits) -> Compiled:
        findings, tuner = Findings(self._card.name), Tuner(self._card)
        is_whole = model.weights.stage == Stage.whole(model.spec)
        self._progress(_TASK, 0, 2)
        try:
            with self._card.active():
                self._precompile(model, limits)
                self._kernels = SelfCheck(model, self._card, tuner, findings, limits.max_step_tokens).run()
                tuner.save(self._warn)
                self._progress(_TASK, 1, 2)
                runner = Runner(model, self._card, self._kernels, TorchBackend(self.device, self.compute_dtype))
                if not self._kernels.in_torch and is_whole:  # torch's shapes follow the batch
                    runner.capture_graphs(limits, findings)
                if model.weights.stage.has_head:  # so that a card that is too small says so now, and not under load
                    self._card.warm_up(lambda: runner.run_largest_step(limits))
        except torch.OutOfMemoryError as error:
            raise MachineError(
                "The GPU ran out of memory while its kernels were being checked.",
                "Close other programs that use it, or lower max_seq_len or max_batch_size.",
            ) from error
        except RuntimeError as error:  # after a kernel has faulted, CUDA refuses all further work
            raise MachineError(
                f"The GPU failed while its kernels were being checked: {describe_error(error)}.",
                f"Set {KERNEL_VARIABLE}=torch to run without Triton.",
            ) from error
        finally:
            self.checks = findings.checks()
        self._progress(_TASK, 2, 2)
        self._has_graphs = runner.has_graphs
        for check in self.checks:
            if not check.passed:
                self._warn(check.warning)
        if in_torch := ", ".join(self._kernels.in_torch):
            self._warn(f"Plain torch runs this model's {in_torch} on the GPU, with no CUDA graphs. That is slower.")
        if not is_whole:
            return Compiled(runner.run)
        return Compiled(runner.run, runner.sample, runner.fetch_logits, runner.fetch_scores, runner.prepare)
