"""Asks the questions, checks each answer as it is given, and runs the review."""

from llama_wizard import hub
from llama_wizard.architecture import read_spec
from llama_wizard.distributions import store
from llama_wizard.distributions.answers import Answers, from_answers, to_answers
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environments import require_environment
from llama_wizard.errors import UserError
from llama_wizard.model_names import catalogue, catalogue_entry
from llama_wizard.providers.quantization import shortest_name
from llama_wizard.providers.reference.config import DEFAULT_CONTEXT, ReferenceConfig
from llama_wizard.wizard import output, questions
from llama_wizard.wizard.prompters import Option, Prompter
from llama_wizard.wizard.questions import Question
from llama_wizard.wizard.unfinished import Unfinished


def first_answers() -> dict[str, object]:
    return {"model": catalogue()[0].id, "quantization": "fp8"}


class Interview:
    def __init__(self, prompter: Prompter, state: Unfinished) -> None:
        self._prompter = prompter
        self._state = state
        self._flags: set[str] = set()
        self._contexts: dict[tuple[str, str | None], int | None] = {}
        self._doubted: set[tuple[str, str | None]] = set()

    def distribution(self, changes: Answers | None = None) -> Distribution:
        answers = {**self._state.answers, **(changes or {})}
        distribution = from_answers(answers)
        if "name" in answers:
            return distribution
        return distribution.model_copy(update={"name": store.unused_name(distribution.name)})

    def _config(self, changes: Answers | None = None) -> ReferenceConfig:
        config = self.distribution(changes).provider
        assert isinstance(config, ReferenceConfig)
        return config

    def _context(self, model: str, revision: str | None, just_named: bool = False) -> int | None:
        """Looks the model up once. Only the answer that names it is refused for its faults, and any other is warned."""
        key = (model, revision)
        if key not in self._contexts:
            context = entry.context if (entry := catalogue_entry(model)) else None
            try:
                context = read_spec(hub.fetch_config(model, revision), model).context
            except UserError as error:
                insisted = isinstance(error, hub.ModelNotFoundError) and key in self._doubted
                if just_named and not insisted and not isinstance(error, hub.ModelUnreachableError):
                    self._doubted.add(key)
                    raise
                output.warn(f"{error} You can still save this set-up.")
            self._contexts[key] = context
        return self._contexts[key]

    def apply(self, changes: Answers, look_up: bool = True) -> None:
        """Keeps the changes, or raises and keeps none."""
        changes, before = dict(changes), self._config()
        require_environment(self.distribution(changes))
        is_new_model = self._config(changes).model != before.model
        if is_new_model and "revision" not in {*changes, *self._flags}:  # a revision belongs to its model
            changes["revision"] = None
        config = self._config(changes)
        if "draft_model" in changes and config.draft_model:
            self._context(config.draft_model, None, just_named=True)
        if look_up and changes.keys() & {"model", "revision", "max_seq_len"}:
            just_named = bool(changes.keys() & {"model", "revision"})
            context = self._context(config.model, config.revision, just_named)
            if context and (config.max_seq_len or 0) > context and "max_seq_len" not in changes:
                output.warn(f"max_seq_len is now {context}, the whole context of {config.model}.")
                changes["max_seq_len"] = context
            elif context:
                config.length_within(context)
        normalised = to_answers(self.distribution(changes))
        self._state.answers.update({key: normalised[key] for key in changes})

    def apply_flags(self, flags: Answers) -> None:
        """A flag answers its question."""
        # Until its own question is answered, the model is only a default, and no judge of the length.
        self.apply(flags, look_up="model" in flags or "model" in self._state.asked)
        self._state.asked += [key for key in flags if key not in self._state.asked]
        self._flags = set(flags)

    def _shown(self, key: str) -> str:
        distribution, config = self.distribution(), self._config()
        if key == "quantization":
            return shortest_name(config.quantization)
        if key == "environment":
            return distribution.environment.type
        if key == "max_seq_len" and config.max_seq_len is None:
            context = self._context(config.model, config.revision)
            return str(min(DEFAULT_CONTEXT, context)) if context else "none"
        value = to_answers(distribution)[key]
        return "none" if value is None else str(value)

    def ask(self, question: Question) -> None:
        output.say()
        output.say(question.help, "dim")
        if question.options and self._prompter.interactive:
            output.say(_choices_hint(question), "dim")
        default = self._shown(question.key)
        while True:
            answer = self._prompter.text(question.key, default, question.options)
            try:
                self.apply({question.key: answer or default})
                break
            except UserError as error:
                insist = " Enter it again to keep it anyway." if isinstance(error, hub.ModelNotFoundError) else ""
                output.say(f"{error}{insist}", "red")
        self._state.asked.append(question.key)
        self._state.save()

    def ask_remaining(self) -> None:
        for question in questions.MAIN:
            if question.key not in self._state.asked:
                self.ask(question)

    def _rows(self, group: tuple[Question, ...]) -> list[Option]:
        return [Option(question.key, self._shown(question.key)) for question in group]

    def _show(self) -> None:
        defaults = to_answers(from_answers(first_answers()))
        answers = to_answers(self.distribution())
        changed = tuple(question for question in questions.ADVANCED if answers[question.key] != defaults[question.key])
        rows = self._rows((*questions.MAIN, *questions.GENERAL, *changed))
        output.print_table([(f"  {row.value}", row.note) for row in rows], console=output.messages)

    def review(self, accept: bool) -> Distribution:
        while True:
            output.say()
            output.say("Review", "bold")
            if accept or not self._prompter.interactive:
                self._show()
            if accept:
                return self.distribution()
            choice = self._choose_change()
            if choice != "save":
                if choice != "back":
                    self.ask(questions.BY_KEY[choice])
            elif self._may_save(self.distribution().name):
                return self.distribution()

    def _choose_change(self) -> str:
        options = [Option("save", "and set it up"), *self._rows((*questions.MAIN, *questions.GENERAL))]
        question = "Save, or change an answer"
        if not self._prompter.interactive:
            return self._prompter.choose(question, options + self._rows(questions.ADVANCED))
        choice = self._prompter.choose(question, [*options, Option("advanced", "device, cache, speculation, server")])
        if choice != "advanced":
            return choice
        return self._prompter.choose("Advanced", [Option("back"), *self._rows(questions.ADVANCED)])

    def _may_save(self, name: str) -> bool:
        if name == self._state.replaces or not store.exists(name):
            return True
        return self._prompter.confirm(f"{name} exists. Replace it?", default=False)


def _choices_hint(question: Question) -> str:
    usable = [option.value for option in question.options if not option.unavailable]
    missing = [option.value for option in question.options if option.unavailable]
    unavailable = f" Not available: {', '.join(missing)}." if missing else ""
    listed = ", ".join(usable)
    return f"Choices: {listed}.{unavailable}" if len(listed) < 100 else "Press Tab for a list."
