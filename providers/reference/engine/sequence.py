"""A request's tokens, and how far the engine has got with them."""

from dataclasses import dataclass, field

from llama_wizard.providers.reference.engine.prefix_cache import Lease

# A chat template ends a prompt with a generation prompt, such as "<|im_start|>assistant\n<think>\n".
_LONGEST_GENERATION_PROMPT = 64
_USUAL_GENERATION_PROMPT = 16


def history_length(prompt: list[int], end_tokens: frozenset[int]) -> int:
    """How much of a prompt a chat's next turn will repeat, even if its template then drops this turn's reasoning.

    That is everything up to the last end-of-turn token. Without one near the end, it is an estimate on the safe side.
    """
    last = len(prompt) - 1
    for position in range(last, max(last - _LONGEST_GENERATION_PROMPT, 0), -1):
        if prompt[position - 1] in end_tokens:
            return position
    return max(len(prompt) - _USUAL_GENERATION_PROMPT, 0)


@dataclass(eq=False)
class Sequence:
    """One line of tokens that the scheduler runs. A request's first sequence also stands for the request."""

    tokens: list[int]  # the prompt, then what was generated
    max_length: int
    scores_prompt: bool = False  # the request wants the log-probability of each prompt token
    beam_width: int = 1
    history_length: int = 0  # where to take a snapshot for the chat's next turn
    prompt_length: int = field(init=False)
    reused: int = 0  # prompt tokens that were in the cache when it first started
    scored: int = 0  # prompt tokens whose log-probabilities have been given out; the first token has none
    has_started: bool = False
    is_held: bool = False  # it may not start yet, even at the head of the queue
    lease: Lease = field(default_factory=Lease)
    draft: list[int] = field(default_factory=list)  # draft tokens to check in the next step

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """How many of its tokens are not in the cache yet."""
        return len(self.tokens) - len(self.lease.tokens)

    @property
    def is_decoding(self) -> bool:
        """False while it reads its prompt, or recomputes its tokens after a preemption."""
        return len(self.lease.tokens) + 1 == len(self.tokens) > self.prompt_length

    @property
    def unscored(self) -> int:
        """How many prompt tokens still need a log-probability."""
        return self.prompt_length - 1 - self.scored if self.scores_prompt else 0

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed. Only the tokens before it can come from the cache."""
        return self.scored if self.unscored else len(self.tokens) - 1
