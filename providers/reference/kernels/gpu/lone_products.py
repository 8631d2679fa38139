"""Triton products for a model that transformers runs. Its layers are not known ahead, so each is tried on first use."""

from collections.abc import Callable

from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu import inputs, products, tiles
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.gpu.ops import Product, product_of
from llama_wizard.providers.reference.kernels.gpu.product_trials import TRIAL_TOKENS, ProductTrials
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.model.weights import Linear


class LoneProducts:
    """Multiplies one matrix at a time, outside our decoder."""

    def __init__(self, card: Card, warn: Callable[[str], None]) -> None:
        self._card, self._warn = card, warn
        self._tuner, self._findings = Tuner(card), Findings(card.name)
        self._trials = ProductTrials(card, self._tuner, self._findings)
        self._tiles: dict[Product, Tile | None] = {}
        self._warned: set[str] = set()

    def _try(self, layer: Linear, tokens: int) -> Tile | None:
        tile = self._trials.tile(layer, TRIAL_TOKENS[tiles.token_range(tokens)], has_residual=False)
        rows = Deferred(self._trials.noise(layer.columns))
        if tile and not self._trials.rowwise(rows, products.input_format(layer.scheme, tile), layer):
            tile = None
        self._tuner.save(self._warn)
        for check in self._findings.checks():
            if not check.passed and check.kernel not in self._warned:
                self._warned.add(check.kernel)
                self._warn(check.warning)
        return tile

    def multiply(self, x: Tensor, layer: Linear) -> Tensor | None:
        """None if no kernel passed its check."""
        with self._card.active():
            if (product := product_of(layer, False, len(x))) not in self._tiles:
                self._tiles[product] = self._try(layer, len(x))
            if (tile := self._tiles[product]) is None:
                return None
            x = x.index_select(1, layer.arrays["column_order"]) if "column_order" in layer.arrays else x.contiguous()
            prepared = inputs.prepare(Deferred(x), products.input_format(layer.scheme, tile), layer)
            return products.multiply(prepared, layer, tile)
