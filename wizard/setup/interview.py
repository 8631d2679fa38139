"""Asks the questions, and runs the review."""

import sys

from llama_wizard import hub
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import (
    Answers,
    default_answers,
    location_of,
    required_keys,
    to_answers,
)
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.coercion import keyword
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.reference.planner.alternatives import find_alternatives
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.providers.registry import PROVIDERS, config_types
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.sizing import sized
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.options import BACK, Option, Suggestions
from llama_wizard.wizard.prompting.prompters import Prompter
from llama_wizard.wizard.setup import gated, questions
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.form import Form

_LOCAL_PROVIDERS = {"reference", "ray", "vllm"}


class Interview:
    """Decides which question comes next, asks it, and puts the answer in the form."""

    def __init__(self, prompter: Prompter, form: Form, advisor: Advisor) -> None:
        self._prompter = prompter
        self._form = form
        self._advisor = advisor
        self._state = form.state
        # Piped answers rely on a fixed order of questions, so only a person is asked the optional ones.
        self._has_person = prompter.interactive or sys.stdin.isatty()

    def _main(self) -> tuple[str, ...]:
        return questions.main_questions(self._form.distribution())

    def _plan(self) -> Plan | None:
        return self._advisor.plan(self._form.distribution())

    def _introduce(self, key: str) -> None:
        output.say()
        output.say(questions.help_line(key, self._form.distribution()), "dim")
        if limit := self._advisor.limit(key, self._form.distribution()):
            output.say(limit, "dim")

    def ask_required(self, changes: Answers) -> dict[str, object]:
        """A plug-in's fields without a default come first: until they have answers, there is nothing to check."""
        provider, given = keyword(changes.get("provider")), dict[str, object]()
        known = {"model", *changes, *(self._state.answers if self._state.answers.get("provider") == provider else ())}
        for key in required_keys(provider) if provider in PROVIDERS else ():
            while key not in known:
                output.say()
                output.say(config_types()[provider].model_fields[location_of(key)[-1]].description or "", "dim")
                answer = self._prompter.text(key, "", Suggestions([], lambda text: True))
                if answer == BACK:
                    raise BadInputError(f"The {provider} provider needs {key}.", "Give it, or choose another provider.")
                given[key] = answer or None
                if faults := self._form.faults_of(key, {**changes, **given}):
                    output.say("\n".join(faults), "red")
                else:
                    known.add(key)
        return given

    def _answer(self, key: str, text: str) -> None:
        before = self._form.distribution().provider.type
        # Only the local providers take a checkpoint as `model`, so a change to or from another asks for it again.
        if key == "provider" and keyword(text) != before and not {keyword(text), before} <= _LOCAL_PROVIDERS:
            required = self.ask_required({key: text})
            self._form.apply({key: text, "model": self._advisor.recommended, **required}, look_up=False)
            self._state.asked = [asked for asked in self._state.asked if asked not in self._main()] + [*required]
            self._form.flags -= set(self._main())
        else:
            is_list = isinstance(to_answers(self._form.distribution())[key], list)
            self._form.apply({key: [] if is_list and keyword(text) == "none" else text})

    def _has_access(self) -> bool:
        config = self._form.distribution().provider
        if not self._has_person or not isinstance(config, LocalModelConfig):
            return True
        if (config.model, config.revision) in self._form.gated:
            self._state.save()
            self._advisor.forget()
        return gated.gain_access(self._prompter, self._form, config.model, config.revision)

    def _keep_stored_quantization(self) -> None:
        """A quantized checkpoint defaults to auto, since fp8 would round its weights a second time."""
        plan, is_default = self._plan(), "quantization" not in self._state.asked and not self._state.replaces
        if plan and plan.facts.inventory.scheme and is_default:
            self._form.apply({"quantization": "auto"})

    def _default(self, key: str) -> str:
        """An open max_seq_len is offered as the longest that fits comfortably."""
        distribution = self._form.distribution()
        if key == "max_seq_len":
            distribution = sized(distribution, planner=self._advisor.planner(distribution))
            if length := getattr(distribution.provider, key, None):
                return str(length)
        return self._form.shown(key)

    def ask(self, key: str) -> bool:
        """False if the user went back."""
        self._introduce(key)
        default = self._default(key)
        options = self._advisor.options(key, self._form.distribution()) if self._has_person else []
        suggestions = Suggestions(options, lambda text: self._form.is_valid({key: text}))
        while (answer := self._prompter.text(key, default, suggestions)) != BACK:
            try:
                if answer or key != "max_batch_size":  # left open, it can be larger for a server than for a chat
                    self._answer(key, answer or default)
            except UserError as error:
                insist = " Enter it again to keep it anyway." if isinstance(error, hub.ModelNotFoundError) else ""
                output.say(f"{error}{insist}", "red")
                continue
            if key != "model" or self._has_access():
                break
        else:
            return False
        if key == "model":
            self._keep_stored_quantization()
        if key not in self._state.asked:
            self._state.asked.append(key)
        self._state.save()
        if key in self._main() and key != "torch_seed" and (plan := self._plan()):
            fit.show_memory(plan)
        return True

    def settle_flags(self, may_ask: bool) -> None:
        """A model given by --model skips its question, so this runs the checks that follow that question."""
        if "model" in self._form.flags:
            self._keep_stored_quantization()
            if may_ask and not self._has_access():
                self._state.asked.remove("model")
                self._form.flags.remove("model")

    def ask_remaining(self) -> None:
        while remaining := [key for key in self._main() if key not in self._state.asked]:
            if not self.ask(remaining[0]):
                earlier = [
                    key for key in self._main()[: self._main().index(remaining[0])] if key not in self._form.flags
                ]
                if earlier:
                    self._state.asked = [key for key in self._state.asked if key != earlier[-1]]
                else:
                    output.say("This is the first question.", "dim")

    def _advanced(self) -> list[str]:
        elsewhere = (*self._main(), *questions.GENERAL, "defaults")  # `defaults` is edited in the file
        return [key for key in to_answers(self._form.distribution()) if key not in elsewhere]

    def _rows(self, keys: list[str]) -> list[Option]:
        return [Option(key, self._form.shown(key)) for key in keys]

    def _listed(self) -> list[Option]:
        """The main answers, and the advanced ones that are not at their defaults."""
        answers = to_answers(self._form.distribution())
        defaults = default_answers(self._form.distribution())
        changed = [key for key in self._advanced() if answers[key] != defaults.get(key)]
        return self._rows([*self._main(), *questions.GENERAL, *changed])

    def _show(self) -> None:
        output.print_table([(f"  {row.value}", row.note) for row in self._listed()], console=output.messages)

    def review(self, accept: bool, must_fit: bool) -> Distribution:
        while True:
            output.say()
            output.say("Review", "bold")
            if accept or not self._prompter.interactive:
                self._show()
            choice = "save" if accept else self._choose_change()
            if choice not in ("save", "back"):
                self.ask(choice)
                if choice not in self._main() and (plan := self._plan()):
                    fit.show_memory(plan)
                self.ask_remaining()
            elif choice == "save":
                if not accept and self._prompter.interactive:  # the menu erased itself, so print the answers
                    self._show()
                if self._fits(must_fit, may_ask=self._has_person and not accept) and (accept or self._may_save()):
                    return self._form.distribution()

    def _choose_change(self) -> str:
        options = [Option("save", "and set it up"), *self._listed()]
        question = "Save, or change an answer"
        if not self._prompter.interactive:
            return self._prompter.choose(question, list(dict.fromkeys(options + self._rows(self._advanced()))))
        choice = self._prompter.choose(question, [*options, Option("advanced", "every other setting")])
        if choice != "advanced":
            return choice
        return self._prompter.choose("Advanced", [Option("back"), *self._rows(self._advanced())])

    def _fits(self, must_fit: bool, may_ask: bool) -> bool:
        """False to show the review again."""
        if (plan := self._plan()) is None or plan.fits:
            return True
        alternatives = find_alternatives(self._advisor.planner(self._form.distribution()), plan)
        if must_fit and not may_ask:
            raise fit.refusal(plan, alternatives)
        output.warn(fit.shortfall(plan))
        if not may_ask:
            return True
        described = [", ".join(f"{key} {value}" for key, value in each.changes.items()) for each in alternatives]
        options = [
            Option(str(number), f"{text} ({format_bytes(each.plan.needs[0].total_bytes)})")
            for number, (text, each) in enumerate(zip(described, alternatives, strict=True), start=1)
        ]
        options += [Option("back", "to the review"), Option("force", "save it as it is")]
        if not self._prompter.interactive:
            output.print_table([(f"  {option.value}", option.note) for option in options], console=output.messages)
        choice = self._prompter.choose("Press a number to make it fit", options)
        if choice.isdigit():
            self._form.apply(alternatives[int(choice) - 1].changes)
            self._state.save()
            output.say(f"Now {described[int(choice) - 1]}.")
            fit.show_memory(alternatives[int(choice) - 1].plan)
            self._has_access()
        return choice == "force"

    def _may_save(self) -> bool:
        name = self._form.distribution().name
        if name == self._state.replaces or not store.exists(name):
            return True
        return self._prompter.confirm(f"{name} exists. Replace it?", default=False)
