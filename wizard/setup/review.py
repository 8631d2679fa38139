"""The review, where any setting can be changed, and where a set-up that doesn't fit is made to."""

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import default_answers, to_answers
from llama_wizard.providers.reference.planner.alternatives import find_alternatives
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.options import BACK, Option
from llama_wizard.wizard.setup import questions
from llama_wizard.wizard.setup.interview import Interview
from llama_wizard.wizard.setup.screen import Screen
from llama_wizard.wizard.setup.steps import EMBEDDINGS, PURPOSE, label_of, setting_of
from llama_wizard.wizard.setup.view import View, answers_table, facts_table

_QUESTION = "Save, or change an answer"


class Review:
    """Ends only with a distribution that may be saved."""

    def __init__(self, screen: Screen, interview: Interview) -> None:
        self._screen = screen
        self._interview = interview
        self._draft = interview.draft
        self._form = interview.draft.form

    def _usual(self) -> list[str]:
        steps = [key for key in self._interview.steps() if key != PURPOSE]
        embeddings = [EMBEDDINGS] if self._form.state.embeddings else []
        return list(dict.fromkeys((*steps, *embeddings, *self._interview.main_questions(), *questions.GENERAL)))

    def _advanced(self) -> list[str]:
        elsewhere = (*self._usual(), "defaults")  # `defaults` is edited in the file
        return [key for key in to_answers(self._form.distribution()) if key not in elsewhere]

    def _listed(self) -> list[str]:
        """The usual settings, and the advanced ones that are not at their defaults."""
        answers = to_answers(self._form.distribution())
        defaults = default_answers(self._form.distribution())
        return [*self._usual(), *(key for key in self._advanced() if answers[key] != defaults.get(key))]

    def _options(self, keys: list[str]) -> list[Option]:
        return [Option(key, self._draft.shown(key), label=label_of(key), key=setting_of(key)) for key in keys]

    def _show(self, title: str) -> None:
        self._screen.show_still(View(title=title, panel=self._draft.facts() if self._screen.has_person else ()))

    def print_summary(self) -> None:
        output.say("llama-wizard", "bold")
        output.messages.print(answers_table([(key, self._draft.shown(key)) for key in self._listed()]))
        if facts := self._draft.facts():
            output.say()
            output.messages.print(facts_table(facts))
        output.say()

    def run(self, accept: bool, must_fit: bool) -> Distribution:
        has_person = self._screen.has_person
        while True:
            self._show("Review")
            if not has_person or (accept and not self._screen.prompter.interactive):
                rows = [(f"  {key}", self._draft.shown(key)) for key in self._listed()]
                output.print_table(rows, console=output.messages)
            choice = "save" if accept else self._choose_change()
            if choice == "save":
                if self._fits(must_fit, may_ask=has_person and not accept) and (accept or self._may_save()):
                    return self._form.distribution()
            elif choice == BACK:
                self._interview.go_back()
            elif choice != "back":
                self._interview.ask(choice)
            if choice != "save":
                self._interview.ask_remaining()

    def _choose_change(self) -> str:
        options = [Option("save", "and set it up", label="Save"), *self._options(self._listed())]
        if not self._screen.has_person:
            return self._screen.choose(_QUESTION, list(dict.fromkeys(options + self._options(self._advanced()))))
        choice = self._screen.choose(
            _QUESTION, [*options, Option("advanced", "every other setting", label="Advanced")], BACK
        )
        if choice != "advanced":
            return choice
        return self._screen.choose("Advanced", [Option("back", label="Back"), *self._options(self._advanced())], "back")

    def _fits(self, must_fit: bool, may_ask: bool) -> bool:
        """False to show the review again."""
        if (plan := self._draft.plan()) is None or plan.fits:
            return True
        alternatives = find_alternatives(self._draft.advisor.planner(self._form.distribution()), plan)
        if must_fit and not may_ask:
            raise fit.refusal(plan, alternatives)
        self._screen.warn(fit.shortfall(plan))
        if not may_ask:
            return True
        described = [", ".join(f"{key} {value}" for key, value in each.changes.items()) for each in alternatives]
        options = [
            Option(str(number), f"{text} ({format_bytes(each.plan.needs[0].total_bytes)})")
            for number, (text, each) in enumerate(zip(described, alternatives, strict=True), start=1)
        ]
        options += [Option("back", "to the review"), Option("force", "save it as it is")]
        choice = self._screen.choose("Press a number to make it fit", options, "back")
        if choice.isdigit():
            self._form.apply(alternatives[int(choice) - 1].changes)
            self._form.state.save()
            self._screen.note(f"Now {described[int(choice) - 1]}.")
            self._interview.has_access()
        return choice == "force"

    def _may_save(self) -> bool:
        name = self._form.distribution().name
        if name == self._form.state.replaces or not store.exists(name):
            return True
        return self._screen.confirm(f"{name} exists. Replace it?", default=False)
