"""What byte-pair vocabularies need and their files leave out: the merges, and how text is split into words."""

from collections.abc import Iterable

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")  # a token for each digit


def merges_for(best_first: Iterable[str]) -> list[tuple[str, str]]:
    """Any two tokens whose join is a token may merge, at that token's rank."""
    ranks = {token: rank for rank, token in enumerate(best_first)}
    return [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
