"""The answers so far, each checked as it is given."""

from collections.abc import Callable
from contextlib import suppress

from llama_wizard import hub
from llama_wizard.architecture import read_spec
from llama_wizard.distributions import store
from llama_wizard.distributions.build.prerequisites import require_environment
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers, from_answers, merged, to_answers
from llama_wizard.errors import MachineError, UserError
from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.coercion import ConfigError
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.quantization import shortest_name
from llama_wizard.providers.reference.encoders.description import EncoderDescription
from llama_wizard.providers.vllm.config import VllmConfig
from llama_wizard.wizard.setup.unfinished import Unfinished

_Model = tuple[str, str | None]  # with its revision


def as_typed(distribution: Distribution, key: str) -> str:
    """What to type to get the answer again."""
    if key == "quantization" and isinstance(distribution.provider, LocalModelConfig):
        return shortest_name(distribution.provider.quantization)
    if key == "max_batch_size" and isinstance(distribution.provider, LocalModelConfig):
        return str(distribution.provider.max_batch_size)
    if key == "environment":
        return distribution.environment.type
    value = to_answers(distribution)[key]
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Form:
    """The wizard's answers. It accepts a change only if the whole is still a valid distribution."""

    def __init__(self, state: Unfinished, warn: Callable[[str], None]) -> None:
        self.state = state
        self._warn = warn
        self.flags: set[str] = set()
        self.gated: set[_Model] = set()  # the models that the Hub has refused access to
        self._contexts: dict[_Model, int | None] = {}
        self._refused_once: set[_Model] = set()

    def distribution(self, changes: Answers | None = None) -> Distribution:
        answers = merged(self.state.answers, changes or {})
        distribution = from_answers(answers)
        if "name" in answers:
            return distribution
        return distribution.model_copy(update={"name": store.unused_name(distribution.name)})

    def is_valid(self, changes: Answers) -> bool:
        try:
            from_answers(merged(self.state.answers, changes))
        except UserError:
            return False
        return True

    def faults_of(self, key: str, changes: Answers) -> list[str]:
        """The faults of one answer alone, for use while other required answers are still missing."""
        try:
            from_answers(merged(self.state.answers, changes))
        except ConfigError as error:
            return [str(fault) for fault in error.faults if fault.location[:1] == (key,)]
        return []

    def _context(self, model: str, revision: str | None, just_named: bool = False) -> int | None:
        """The model's context length, looked up once.

        A faulty model raises if the user has just named it, and otherwise only warns. So does a model that was
        not found and is entered a second time, since it may be private.
        """
        key = (model, revision)
        if key not in self._contexts:
            context = entry.context if (entry := catalogue_entry(model)) else None
            try:
                folder = hub.fetch_config(model, revision)
                task = hub.fetch_task(model, revision)
                context = (EncoderDescription(model, folder, task) if task else read_spec(folder, model)).context
            except UserError as error:
                insisted = isinstance(error, hub.ModelNotFoundError) and key in self._refused_once
                if just_named and not insisted and not isinstance(error, hub.ModelUnreachableError):
                    self._refused_once.add(key)
                    raise
                if isinstance(error, hub.ModelGatedError):
                    self.gated.add(key)
                self._warn(f"{error} You can still save this set-up.")
            self._contexts[key] = context
        return self._contexts[key]

    def look_up_again(self, model: str, revision: str | None) -> None:
        self._contexts.pop((model, revision), None)
        self.gated.discard((model, revision))
        self._context(model, revision)

    def _follow_model(self, changes: dict[str, object], look_up: bool) -> None:
        """Checks the changes against the model, and adds those that follow from it."""
        is_new_model = self.distribution(changes).provider.model != self.distribution().provider.model
        if is_new_model and "revision" not in {*changes, *self.flags}:  # a revision belongs to its model
            changes["revision"] = None
        config = self.distribution(changes).provider
        assert isinstance(config, LocalModelConfig)
        if isinstance(config, VllmConfig) and changes.keys() & {"tensor_parallel_size", "pipeline_parallel_size"}:
            with suppress(hub.ModelUnreachableError, hub.ModelNotFoundError):
                config.check_split(read_spec(hub.fetch_config(config.model, config.revision), config.model))
        if "draft_model" in changes and config.draft_model:
            self._context(config.draft_model, None, just_named=True)
        if look_up and changes.keys() & {"model", "revision", "max_seq_len"}:
            just_named = bool(changes.keys() & {"model", "revision"})
            context = self._context(config.model, config.revision, just_named)
            if context and (config.max_seq_len or 0) > context and "max_seq_len" not in changes:
                self._warn(f"max_seq_len is now {context}, the whole context of {config.model}.")
                changes["max_seq_len"] = context
            elif context:
                config.length_within(context)

    def _give_it_an_environment(self, changes: dict[str, object]) -> None:
        """A provider that this Python lacks gets a venv, unless the user said where it runs."""
        distribution = self.distribution(changes)
        if distribution.environment.type == "current" and "environment" not in {*changes, *self.flags}:
            try:
                distribution.provider.check_installed()
            except MachineError as error:
                self._warn(f"{error.problem} environment is now venv, which installs it.")
                changes["environment"] = "venv"

    def apply(self, changes: Answers, look_up: bool = True) -> None:
        """Keeps the changes, or raises and keeps none."""
        changes = dict(changes)
        self._give_it_an_environment(changes)
        require_environment(self.distribution(changes))
        if isinstance(self.distribution(changes).provider, LocalModelConfig):
            self._follow_model(changes, look_up)
        normalised = to_answers(self.distribution(changes))
        self.state.answers = {key: normalised[key] for key in merged(self.state.answers, changes)}

    def apply_flags(self, flags: Answers) -> None:
        """A flag answers its question."""
        # Until its own question is answered, the model is only a default, so max_seq_len is not checked against it.
        self.apply(flags, look_up="model" in flags or "model" in self.state.asked)
        self.state.asked += [key for key in flags if key not in self.state.asked]
        self.flags = set(flags)

    def shown(self, key: str) -> str:
        config = (distribution := self.distribution()).provider
        if key == "max_seq_len" and isinstance(config, LocalModelConfig) and config.max_seq_len is None:
            context = self._context(config.model, config.revision)
            is_encoder = hub.find_task(config.model, config.revision)  # whose own settings give its length
            return str(config.length_within(context)) if context and not is_encoder else "none"
        return as_typed(distribution, key)
