"""The set-up as it stands: the answers that were given, and the purpose's defaults for the rest."""

from functools import partial

from llama_wizard import hub
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers
from llama_wizard.errors import UserError
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.wizard.actions.sizing import sized
from llama_wizard.wizard.plan.encoders import EncoderPlan
from llama_wizard.wizard.setup import embeddings, panel, proposals
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.form import Form
from llama_wizard.wizard.setup.proposals import Proposal
from llama_wizard.wizard.setup.purposes import PURPOSES, Purpose
from llama_wizard.wizard.setup.steps import EMBEDDINGS, PURPOSE
from llama_wizard.wizard.setup.view import Facts

# The panel follows these while they are being typed. Planning some others would ask the Hub at every key.
_PREVIEWED = (*proposals.KEYS, "environment", "device", "kv_cache_dtype", "kv_cache_tokens", "threads", "offload")
_REASONS = {
    (EMBEDDINGS, embeddings.DEFAULT): "it is small and quick, even on a CPU",
    ("host", "127.0.0.1"): "nothing is opened to the network unless you choose it",
    ("environment", "current"): "there is nothing to build",
}


class Draft:
    """Says what each question defaults to, and what the answers would need."""

    def __init__(self, form: Form, advisor: Advisor) -> None:
        self.form = form
        self.advisor = advisor
        self._state = form.state
        self._chosen = set(self._state.asked)  # answers of the user's own, which outlast going back
        self._embedder: EncoderPlan | None = None

    @property
    def purpose(self) -> Purpose | None:
        return PURPOSES.get(self._state.purpose or "")

    def _is_open(self, key: str) -> bool:
        return key not in self._state.asked and key not in self._chosen

    def set_purpose(self, purpose: Purpose) -> None:
        self._state.purpose = purpose.name
        self._state.embeddings = embeddings.DEFAULT if EMBEDDINGS in purpose.extra_steps else None
        self._embedder = None
        if (
            self._is_open("model")
            and not self._state.replaces
            and isinstance(self.form.distribution().provider, LocalModelConfig)
        ):
            self.form.apply({"model": self.advisor.recommended(purpose)}, look_up=False)

    def set_embeddings(self, answer: str) -> str | None:
        """Returns a warning, if the model could not be looked up."""
        model = None if answer.lower() == embeddings.NONE else embeddings.resolve(answer)
        embedder = warning = None
        try:
            embedder = embeddings.plan(model, self.advisor.machine) if model else None
        except hub.ModelUnreachableError as error:
            warning = f"{error} You can still save this set-up."
        self._state.embeddings, self._embedder = model, embedder
        return warning

    def record(self, key: str, is_own_choice: bool) -> None:
        if is_own_choice:
            self._chosen.add(key)
        if key not in self._state.asked:
            self._state.asked.append(key)
        self._state.save()

    def reopen(self, key: str) -> None:
        """For going back. A size that was only proposed is dropped, since it followed from the answers before it."""
        self._state.asked = [each for each in self._state.asked if each != key]
        if self.purpose and self._is_open(key) and key in ("max_seq_len", "max_batch_size"):
            self._state.answers.pop(key, None)

    def _proposals(self, changes: Answers) -> dict[str, Proposal]:
        open_keys = [key for key in proposals.KEYS if self._is_open(key) and key not in changes]
        if not (self.purpose and open_keys):
            return {}
        return proposals.propose(self.purpose, partial(self.advisor.plan, self.form.distribution(changes)), open_keys)

    def distribution(self, changes: Answers | None = None) -> Distribution:
        proposed = {key: proposal.value for key, proposal in self._proposals(changes or {}).items()}
        return self.form.distribution({**proposed, **(changes or {})})

    def before(self, key: str) -> Distribution:
        """For weighing one answer: a context is sized before the batch that will fill the room that it leaves."""
        if key == "max_seq_len" and self.purpose and self.purpose.least_batch > 1 and self._is_open("max_batch_size"):
            return self.distribution({"max_batch_size": self.purpose.least_batch})
        return self.distribution()

    def plan(self) -> Plan | None:
        return self.advisor.plan(self.form.distribution())

    def shown(self, key: str) -> str:
        """An answer, as a person would type it."""
        if key == PURPOSE:
            return self.purpose.label if self.purpose else ""
        if key == EMBEDDINGS:
            return self._state.embeddings or embeddings.NONE
        config = self.form.distribution().provider
        is_left_open = key == "max_batch_size" and isinstance(config, LocalModelConfig) and not config.has_batch_size
        return "auto" if is_left_open else self.form.shown(key)

    def default(self, key: str) -> Proposal:
        """With no purpose, an open max_seq_len is offered as the longest that fits comfortably."""
        if key in proposals.KEYS and (proposal := self._proposals({}).get(key)):
            return proposal
        distribution = self.form.distribution()
        if key == "max_seq_len":
            distribution = sized(distribution, planner=self.advisor.planner(distribution))
            if length := getattr(distribution.provider, key, None):
                return Proposal(str(length), "")
        value, reason = self.shown(key), ""
        if key == "model" and self.purpose and value == self.advisor.recommended(self.purpose):
            reason = self.purpose.why_model
        elif self.purpose:
            reason = _REASONS.get((key, value), "")
        return Proposal(value, reason)

    def facts(self, key: str = "", answer: str = "") -> Facts:
        """The panel, as it would be with that answer. It is empty for a model that is not planned here."""
        is_listed = key == "model" and any(offer.model == answer for offer in self.advisor.offers)
        changes: dict[str, object] = {key: answer} if answer and (key in _PREVIEWED or is_listed) else {}
        try:
            if is_listed and answer != self.form.distribution().provider.model:
                changes |= self._following(answer)
            plan = self.advisor.plan(self.distribution(changes))
        except UserError:  # half typed
            plan = None
        plan = plan or self.advisor.plan(self.distribution())
        return panel.facts_of(plan, self._embedder) if plan else ()

    def _following(self, model: str) -> dict[str, object]:
        """What the form changes along with the model."""
        context = self.advisor.here.facts_of(model).spec.context
        length = getattr(self.form.distribution().provider, "max_seq_len", None)
        return {"revision": None} | ({"max_seq_len": context} if length and length > context else {})
