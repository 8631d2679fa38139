"""Decides which question comes next, asks it, and puts the answer in the form."""

from dataclasses import replace

from llama_wizard import hub
from llama_wizard.addresses import is_loopback
from llama_wizard.distributions.file.answers import Answers, location_of, required_keys, to_answers
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.coercion import keyword
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.registry import PROVIDERS, config_types
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.options import BACK, NO_SUGGESTIONS, Suggestions
from llama_wizard.wizard.prompting.prompters import InputEndedError
from llama_wizard.wizard.setup import embeddings, gated, questions
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.choices import KEY_VARIABLE, choices_for
from llama_wizard.wizard.setup.draft import Draft
from llama_wizard.wizard.setup.form import Form
from llama_wizard.wizard.setup.opening import ask_purpose
from llama_wizard.wizard.setup.ports import unclaimed_port
from llama_wizard.wizard.setup.proposals import Proposal
from llama_wizard.wizard.setup.purposes import CHAT, Purpose
from llama_wizard.wizard.setup.screen import Screen
from llama_wizard.wizard.setup.steps import EMBEDDINGS, PURPOSE, steps_for
from llama_wizard.wizard.setup.switches import Switches
from llama_wizard.wizard.setup.unfinished import Unfinished
from llama_wizard.wizard.setup.view import View

_LOCAL_PROVIDERS = {"reference", "ray", "vllm"}


class Interview:
    """A pipe is asked its provider's questions and no others. A person is also asked the purpose and where to run."""

    def __init__(self, screen: Screen, state: Unfinished, switches: Switches) -> None:
        self._screen = screen
        self._state = state
        self._switches = switches
        self._advisor = Advisor()
        if "model" not in state.answers:
            state.answers["model"] = self._advisor.recommended()
        self._form = Form(state, screen.warn)
        self.draft = Draft(self._form, self._advisor)
        self._is_guided = False  # whether it asks more than the provider's questions
        self._asks_purpose = False
        self._has_added_key = False
        self._has_read_an_answer = False

    def main_questions(self) -> tuple[str, ...]:
        return questions.main_questions(self._form.distribution())

    def _is_local(self) -> bool:
        return isinstance(self._form.distribution().provider, LocalModelConfig)

    def _steps_for(self, purpose: Purpose | None) -> list[str]:
        if not self._screen.has_person:
            return list(self.main_questions())
        main = [key for key in self.main_questions() if key != "torch_seed"]
        return steps_for(purpose, main) if self._is_guided and self._is_local() else main

    def steps(self) -> list[str]:
        """With those that a flag has answered."""
        return self._steps_for(self.draft.purpose or (CHAT if self._asks_purpose else None))

    def _unflagged(self, steps: list[str]) -> list[str]:
        return [key for key in steps if key not in self._form.flags]

    def begin(self, flags: Answers, purpose: Purpose | None, is_new: bool) -> None:
        """Takes the flags and any purpose that is known, and asks what is left."""
        if self._advisor.machine.gpus and not self._advisor.machine.usable_gpus():
            self._screen.warn("The installed torch was not built for this GPU. `llama doctor` says how to mend that.")
        self._form.apply_flags({**flags, **self._ask_required(flags)})
        accepts = self._switches.accept
        # A command that names the model and accepts the review, or answers everything, is spared the other steps.
        is_spared = (accepts and "model" in flags) or not self._unflagged(self.steps())
        self._is_guided = self._screen.has_person and not is_spared
        self._asks_purpose = self._is_guided and is_new
        if purpose:
            self.draft.set_purpose(purpose)
            self._state.asked.append(PURPOSE)
            self._form.flags |= {PURPOSE} if self._switches.purpose else set()
        if self._asks_purpose and "port" not in flags:
            self._state.answers["port"] = unclaimed_port(self._form.distribution().server.port)
        if not self._is_guided:  # and so is a run that resumes it
            self._state.asked += ["environment", "host", EMBEDDINGS]
        self._settle_model_flag(may_ask=not accepts)
        # Flags for a saved set-up change only themselves, unless answers are piped too.
        is_edit = accepts and bool(flags) and bool(self._state.replaces) and "provider" not in flags
        if is_edit and self._screen.has_person:
            return
        try:
            self.ask_remaining()
        except InputEndedError:
            if not is_edit or self._has_read_an_answer:
                raise
            self._screen.note("No answers were piped, so the other settings stay as they are.", "dim")

    def _ask_required(self, changes: Answers) -> dict[str, object]:
        """A plug-in's fields without a default come first: until they have answers, there is nothing to check."""
        provider, given = keyword(changes.get("provider")), dict[str, object]()
        known = {"model", *changes, *(self._state.answers if self._state.answers.get("provider") == provider else ())}
        for key in required_keys(provider) if provider in PROVIDERS else ():
            while key not in known:
                field = config_types()[provider].model_fields[location_of(key)[-1]]
                self._screen.show_still(View(title="", help=field.description or ""))
                answer = self._screen.ask(key, "")
                if answer == BACK:
                    raise BadInputError(f"The {provider} provider needs {key}.", "Give it, or choose another provider.")
                given[key] = answer or None
                if faults := self._form.faults_of(key, {**changes, **given}):
                    self._screen.note("\n".join(faults), "red")
                else:
                    known.add(key)
        return given

    def _changes(self, key: str, text: str) -> dict[str, object]:
        """A person who opens the server to the network gets the key that this needs."""
        distribution = self._form.distribution()
        if key == "host" and self._screen.has_person:
            if not is_loopback(text) and not distribution.server.api_key:
                return {key: text, "api_key": f"${{env.{KEY_VARIABLE}}}"}
            if is_loopback(text) and self._has_added_key:
                return {key: text, "api_key": None}
        is_list = isinstance(to_answers(distribution)[key], list)
        return {key: [] if is_list and keyword(text) == "none" else text}

    def _answer(self, key: str, text: str) -> None:
        before = self._form.distribution().provider.type
        if key == EMBEDDINGS:
            if warning := self.draft.set_embeddings(text):
                self._screen.warn(warning)
        # Only the local providers take a checkpoint as `model`, so a change to or from another asks for it again.
        elif key == "provider" and keyword(text) != before and not {keyword(text), before} <= _LOCAL_PROVIDERS:
            required = self._ask_required({key: text})
            model = self._advisor.recommended(self.draft.purpose)
            self._form.apply({key: text, "model": model, **required}, look_up=False)
            main = self.main_questions()
            self._state.asked = [asked for asked in self._state.asked if asked not in main] + [*required]
            self._form.flags -= set(main)
        else:
            changes = self._changes(key, text)
            self._form.apply(changes)
            if "api_key" in changes:
                self._has_added_key = key == "host" and changes["api_key"] is not None

    def has_access(self) -> bool:
        """False if the Hub refuses the model, and the user would rather choose another."""
        config = self._form.distribution().provider
        if not self._screen.has_person or not isinstance(config, LocalModelConfig):
            return True
        if (config.model, config.revision) in self._form.gated:
            self._state.save()
            self._advisor.forget()
            self._screen.show_still(View(title="A gated model"))
        return gated.gain_access(self._screen, self._form, config.model, config.revision)

    def _keep_stored_quantization(self) -> None:
        """A quantized checkpoint defaults to auto, since fp8 would round its weights a second time."""
        plan, is_default = self.draft.plan(), "quantization" not in self._state.asked and not self._state.replaces
        if plan and plan.facts.inventory.scheme and is_default:
            self._form.apply({"quantization": "auto"})

    def _settle_model_flag(self, may_ask: bool) -> None:
        """A model given by --model skips its question, so this runs the checks that follow that question."""
        if "model" in self._form.flags:
            self._keep_stored_quantization()
            if may_ask and not self.has_access():
                self._state.asked.remove("model")
                self._form.flags.remove("model")

    def _suggestions(self, key: str, default: str) -> Suggestions:
        if not self._screen.has_person:
            return NO_SUGGESTIONS
        if key == EMBEDDINGS:
            return Suggestions(embeddings.OPTIONS, lambda text: "/" in text)
        recommended = self._advisor.recommended(self.draft.purpose) if key == "model" else ""
        listed = choices_for(key, default, self.draft.before(key), self._advisor, recommended)
        if key in ("max_seq_len", "max_batch_size", "host"):  # a wrong number must be refused, not searched for
            return listed
        return replace(listed, is_answer=lambda text: self._form.is_valid(self._changes(key, text)))

    def _introduce(self, key: str, default: Proposal, suggestions: Suggestions) -> None:
        about = embeddings.HELP if key == EMBEDDINGS else questions.help_line(key, self._form.distribution())
        limit = self._advisor.limit(key, self.draft.before(key))
        if not self._screen.has_person:
            self._screen.show_still(View(title="", help=about, advice=limit))
            return
        steps = self.steps()
        asked = self._unflagged(steps)
        label = next((each.shown[0] for each in suggestions.options if each.value == default.value), default.value)
        view = View(
            title="Changing an answer"
            if key in self._state.asked or key not in asked
            else f"Step {asked.index(key) + 1} of {len(asked)}",
            answers=[(each, self.draft.shown(each) if each in self._state.asked else "") for each in steps],
            current=key,
            help=f"{about} {limit}".strip(),
            advice=f"Why {label}: {default.reason}." if default.reason else "",
        )
        self._screen.show(lambda answer: replace(view, panel=self.draft.facts(key, answer or default.value)))

    def _ask_purpose(self) -> None:
        purpose = ask_purpose(
            self._screen, self.draft.purpose or CHAT, lambda each: self._unflagged(self._steps_for(each))
        )
        self.draft.set_purpose(purpose)
        self.draft.record(PURPOSE, is_own_choice=True)

    def ask(self, key: str) -> bool:
        """False if the user went back."""
        if key == PURPOSE:
            self._ask_purpose()
            return True
        default = self.draft.default(key)
        suggestions = self._suggestions(key, default.value)
        # Release 0.1.0 showed a pipe an open batch as 1, and a script may wait for those words.
        shown = (
            "1" if (key, default.value, self._screen.has_person) == ("max_batch_size", "auto", False) else default.value
        )
        self._introduce(key, default, suggestions)
        while (answer := self._screen.ask(key, shown, suggestions)) != BACK:
            self._has_read_an_answer = True
            try:
                self._answer(key, answer or default.value)
            except UserError as error:
                may_insist = key != EMBEDDINGS and isinstance(error, hub.ModelNotFoundError)
                self._screen.note(f"{error}{' Enter it again to keep it anyway.' * may_insist}", "red")
                continue
            if key != "model" or self.has_access():
                break
            self._introduce(key, default, suggestions)
        else:
            return False
        if key == "model":
            self._keep_stored_quantization()
        self.draft.record(key, is_own_choice=answer not in ("", default.value))
        if not self._screen.has_person and key != "torch_seed" and (plan := self.draft.plan()):
            fit.show_memory(plan)
        return True

    def go_back(self, current: str | None = None) -> None:
        """Opens the step before that one again, or else the last."""
        steps = self._unflagged(self.steps())
        if earlier := steps[: steps.index(current)] if current in steps else steps:
            self.draft.reopen(earlier[-1])
        else:
            self._screen.note("This is the first question.", "dim")

    def ask_remaining(self) -> None:
        while key := next((key for key in self.steps() if key not in self._state.asked), None):
            if not self.ask(key):
                self.go_back(key)
