"""The distributions that a server of several models offers, by the names that clients list."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from llama_wizard import encoder_files, hub, weight_cache
from llama_wizard.architecture import read_spec
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers, location_of, with_answers
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.distributions.yaml_file import Notify
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.model_names import is_local, shown_name
from llama_wizard.providers.coercion import coerce
from llama_wizard.server.config import ServerConfig

_FOR_ONE_MODEL = ("model", "provider", "environment", "revision", "adapter", "draft_model")


def server_config(flags: Answers) -> ServerConfig:
    """The front's own settings. A distribution's address and key are for when it is served alone."""
    if key := next((key for key in _FOR_ONE_MODEL if key in flags), None):
        flag = f"--{key.replace('_', '-')}"
        raise BadInputError(f"{flag} is for one model.", "Give one target, or save that setting in a distribution.")
    return coerce(ServerConfig, {key: value for key, value in flags.items() if key in ServerConfig.model_fields})


def digest_of(distribution: Distribution) -> str:
    """Equal for distributions that answer alike."""
    settings = distribution.model_dump(mode="json", exclude={"name", "server"})
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _with_flags(distribution: Distribution, flags: Answers) -> Distribution:
    """A provider's flag, such as --quantization, goes to every model that has that setting."""
    fields = {("provider", name) for name in type(distribution.provider).model_fields}
    fields |= {("server", "keep_alive"), ("server", "max_queue")}
    own = {key: value for key, value in flags.items() if location_of(key) in fields}
    return with_answers(distribution, own) if own else distribution


def named(target: str, flags: Answers) -> tuple[str, Distribution]:
    """A Hub model goes by its id, and another app's by its name there. No path is listed: a distribution's name is."""
    distribution = resolve_target(target, {}, notify=lambda note: None)
    model = shown_name(distribution.provider.model)
    is_bare = not store.exists(target) and not is_local(shown_name(target)) and not is_local(model)
    return model if is_bare else distribution.name, _with_flags(distribution, flags)


def require_one_node(distribution: Distribution) -> None:
    if not distribution.provider.starts_alone:
        raise BadInputError("It runs on several nodes.", f"Serve it alone, with `llama serve {distribution.name}`.")


def _add(offers: dict[str, Distribution], name: str, distribution: Distribution, flags: Answers) -> None:
    if distribution.server.api_key and not server_config(flags).api_key:
        problem = f"{name} has an api_key, and a server of several models would offer it without one."
        raise BadInputError(problem, "Give that server a key with --api-key, or serve the model alone.")
    if offers.setdefault(name, distribution) != distribution:
        raise BadInputError(f"Two models would both be called {name}.", "Save one under another name.")


def _models_on_disk() -> Iterator[str]:
    """The whole downloads and other apps' models that we can run, and the paths that have been run before."""
    folders = sorted({file.model for file in weight_cache.cached_files() if is_local(file.model)})
    for model in dict.fromkeys((*hub.cached_configs(), *hub.ggufs_on_disk(), *folders)):
        with suppress(UserError):
            if folder := hub.find_on_disk(model):
                if not encoder_files.task_in(folder):
                    read_spec(folder, model)
                yield model


def _everything(flags: Answers, notify: Notify) -> dict[str, Distribution]:
    offers: dict[str, Distribution] = {}
    for target in (*store.names(), *_models_on_disk()):
        if is_local(shown_name(target)) and any(each.provider.model == target for each in offers.values()):
            continue
        try:
            name, distribution = named(target, flags)
            require_one_node(distribution)
            _add(offers, name, distribution, flags)
        except UserError as error:
            notify(f"{target} is not offered. {error}")
    return offers


def offered(targets: Sequence[str], flags: Answers, notify: Notify, strict: bool = False) -> dict[str, Distribution]:
    """With no targets, every distribution and every model on disk.

    A target that can't be offered is left out with a note, unless `strict`: a running server must outlive that.
    """
    if not targets:
        return _everything(flags, notify)
    offers: dict[str, Distribution] = {}
    for target in targets:
        try:
            _add(offers, *named(target, flags), flags)
        except UserError as error:
            if strict:
                raise
            notify(f"{target} is not offered. {error}")
    return offers
