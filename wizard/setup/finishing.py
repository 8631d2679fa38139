"""What follows the review: save, download, try the model, and say how to repeat it."""

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import default_answers, from_answers, to_answers
from llama_wizard.providers.engines import task_of
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import installing
from llama_wizard.wizard.actions.running import running
from llama_wizard.wizard.flags import field_flags
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.prompters import Prompter
from llama_wizard.wizard.setup import embeddings, questions
from llama_wizard.wizard.setup.ending import Ending
from llama_wizard.wizard.setup.form import as_typed
from llama_wizard.wizard.setup.purposes import CHAT, PURPOSES
from llama_wizard.wizard.setup.switches import Switches
from llama_wizard.wizard.setup.unfinished import Unfinished

_OWN_OPTIONS = {"yes", "resume", "download", "force", "purpose", "help"}  # of `llama setup`, which no field can take


def repeating_command(distribution: Distribution, switches: Switches) -> list[str]:
    """With flags where they can say everything, so that it also works on a machine that lacks the file."""
    answers = to_answers(distribution)
    defaults = default_answers(distribution)
    changed = [key for key in answers if key != "name" and answers[key] != defaults.get(key)]
    if answers["provider"] != "reference":
        changed.append("provider")
    typed = {key: as_typed(distribution, key) for key in (*questions.main_questions(distribution), *changed)}
    if "max_batch_size" in typed and answers["max_batch_size"] is None:  # a number would fix what is left open
        typed["max_batch_size"] = "auto"
    ending = ["--force"] if switches.force else []
    if not switches.download:
        ending.append("--no-download")
    has_flags = typed.keys() <= {flag.key for flag in field_flags() if not flag.is_switch} - _OWN_OPTIONS
    if has_flags and from_answers({"name": distribution.name, **typed}) == distribution:
        return ["llama", "setup", distribution.name, *fit.as_flags(typed), "--yes", *ending]
    return ["llama", "install", str(store.path_of(distribution.name)), *ending]


def _conclude(made: list[Distribution], switches: Switches) -> None:
    output.say()
    output.say(f"The set-up is in {' and '.join(str(store.path_of(each.name)) for each in made)}")
    output.say("To repeat it with no questions:")
    for distribution in made:
        output.say_command(repeating_command(distribution, switches))


def _add_embedder(embedder: Distribution, switches: Switches) -> None:
    with installing.keeping_what_worked(embedder):
        installing.save(embedder)
        if switches.download:
            installing.finish(embedder, switches.force)


def finish(distribution: Distribution, state: Unfinished, switches: Switches, prompter: Prompter | None) -> None:
    """With a prompter, it ends by offering to put the model to use."""
    task = None
    starts = switches.download and distribution.provider.starts_alone
    with installing.keeping_what_worked(distribution):
        installing.save(distribution)
        state.answers["name"] = state.replaces = distribution.name
        state.save()
        if switches.download:
            installing.repair(distribution)
        if switches.download and not starts:
            installing.finish_node(distribution)
        elif starts and installing.build(distribution):  # which has tried the model
            task = task_of(distribution.provider)
            installing.announce(distribution.name, task)
        elif starts:
            with running(distribution) as provider:
                task = installing.prove(provider, distribution.name)
        if starts:
            installing.record_proof(distribution)
    made = [distribution]
    if state.embeddings and not task:
        made.append(embeddings.beside(distribution, state.embeddings))
        _add_embedder(made[-1], switches)
    state.discard()
    _conclude(made, switches)
    if starts and prompter:
        Ending(prompter, made, generates=not task).offer(PURPOSES.get(state.purpose or "", CHAT).ending)
