"""What a model can be for, and what each purpose asks of it. It imports little, for the first question."""

from dataclasses import dataclass

from llama_wizard.errors import BadInputError
from llama_wizard.suggest import advise

K = 1024


@dataclass(frozen=True, kw_only=True)
class Purpose:
    """The wishes from which the wizard works out its defaults. Each `why` is shown beside one."""

    name: str
    label: str
    note: str
    why_model: str
    needs_tools: bool = False
    quantization: str = "fp8"
    why_quantization: str = "it halves the memory, and stays near the original"
    least_context: int  # the recommended model must have room for this much
    context: int  # and gets up to this much
    why_context: str
    least_batch: int = 1  # with more than 1, the batch is as large as fits, and not left open
    why_batch: str
    extra_steps: tuple[str, ...] = ()
    ending: str  # what Enter does once it is set up


CHAT = Purpose(
    name="chat",
    label="Chat",
    note="talk to it, here or in a chat page",
    why_model="the largest that leaves memory to spare and writes as fast as you read",
    least_context=4 * K,
    context=32 * K,
    why_context="a long conversation stays in its memory",
    why_batch="one at a time in a chat, and four if you serve it",
    ending="chat",
)
AGENT = Purpose(
    name="agent",
    label="A coding agent",
    note="for Codex, Claude Code or opencode",
    why_model="the largest that calls tools and has room for a long context",
    needs_tools=True,
    quantization="int8",
    why_quantization="code has to be exact, and this is the most exact at half the size",
    least_context=32 * K,
    context=64 * K,
    why_context="an agent's instructions and files fill many tokens",
    why_batch="an agent's side requests share one cache with its main one",
    ending="connect",
)
TEAM = Purpose(
    name="team",
    label="A team's server",
    note="many people's requests at once",
    why_model="the largest that has room for four people at once",
    why_quantization="it halves the weights, which leaves room for more people",
    least_context=8 * K,
    context=8 * K,
    why_context="each request has a context of its own, so a modest one lets more in",
    least_batch=4,
    why_batch="as many as fit with memory to spare; more requests wait their turn",
    extra_steps=("host",),
    ending="start",
)
SEARCH = Purpose(
    name="search",
    label="Search over documents",
    note="finds passages, and answers",
    why_model="the largest that has room for the passages that a search finds",
    least_context=8 * K,
    context=16 * K,
    why_context="a question comes with the passages that were found for it",
    why_batch="a server then answers four questions at once",
    extra_steps=("embeddings",),
    ending="start",
)
PURPOSES = {purpose.name: purpose for purpose in (CHAT, AGENT, TEAM, SEARCH)}


def purpose_called(name: str) -> Purpose:
    if purpose := PURPOSES.get(name.strip().lower()):
        return purpose
    raise BadInputError(f"{name!r} is not a purpose.", advise(name, PURPOSES))
