"""Byte-pair merges, for vocabularies that rank whole tokens."""

from collections.abc import Iterable


def merges_for(best_first: Iterable[str]) -> list[tuple[str, str]]:
    """Any two tokens whose join is a token may merge, at that token's rank."""
    ranks = {token: rank for rank, token in enumerate(best_first)}
    return [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
