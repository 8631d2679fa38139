"""What one forward pass computes, in plain integers."""

from dataclasses import dataclass

from llama_wizard.memory import BLOCK_TOKENS


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the first token's position
    blocks: list[int]  # the sequence's cache blocks, up to the last of these tokens
    outputs: int  # how many of the last tokens need logits


@dataclass(frozen=True)
class Draw:
    """How one row of logits becomes a token. `sampler.pick` defines it."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float  # 1 is off
    min_p: float  # 0 is off
    uniform: float  # in [0, 1): a point on the kept tokens' cumulative weights, in token order


class Batch:
    """Spans laid end to end, a row for each token."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []  # block * BLOCK_TOKENS + offset
        self.starts = [0]
        self.output_rows: list[int] = []
        for span in spans:
            positions = range(span.start, span.start + len(span.tokens))
            self.tokens += span.tokens
            self.positions += positions
            self.slots += [span.blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in positions]
            self.starts.append(len(self.tokens))
            self.output_rows += range(len(self.tokens) - span.outputs, len(self.tokens))


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens both lists start with."""
    pairs = zip(first, second, strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
