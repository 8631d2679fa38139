"""What the leader tells its followers, and how they carry it out. Only the leader schedules and samples."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from llama_wizard.providers.reference.loading.load import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.forward import do_nothing
from llama_wizard.providers.reference.model.link import Link
from llama_wizard.state import Kind


@dataclass(frozen=True)
class Follower:
    link: Link
    models: list[LoadedModel] = field(default_factory=list)


@dataclass(frozen=True)
class Loaded:
    weights_bytes: int
    kv_cache_bytes: int
    warnings: list[str]


@dataclass(frozen=True)
class Load:
    name: str
    folder: Path
    settings: Settings

    def __call__(self, follower: Follower) -> Loaded:
        if self.settings.device != "cpu":
            torch.cuda.set_device(self.settings.device)  # or it would also take a context on the first card
        warnings: list[str] = []
        loaded = load_model(self.name, self.folder, self.settings, warnings.append, link=follower.link)
        follower.models.append(loaded)
        return Loaded(loaded.weights_bytes, loaded.kv_cache_bytes, warnings)


@dataclass(frozen=True)
class Connect:
    meeting: Path

    def __call__(self, follower: Follower) -> None:
        follower.link.connect(self.meeting, torch.device(follower.models[0].backend.device))


@dataclass(frozen=True)
class RunBatch:
    model: int
    spans: list[Span]

    def __call__(self, follower: Follower) -> None:
        model, batch = follower.models[self.model], Batch(self.spans)
        if model.sample:
            model.sample(batch, [], do_nothing)  # which leaves the logits on the card
        else:
            model.forward(batch)


@dataclass(frozen=True)
class Copy:
    model: int
    kind: Kind
    source: int
    target: int

    def __call__(self, follower: Follower) -> None:
        cache = follower.models[self.model].cache
        copies = {Kind.PAGES: cache.copy_block, Kind.WINDOW: cache.copy_window_block, Kind.RECURRENT: cache.copy_slot}
        copies[self.kind](self.source, self.target)


Order = Load | Connect | RunBatch | Copy
