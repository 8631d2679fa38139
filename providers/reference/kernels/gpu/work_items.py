"""Cuts a step's attention into work items of about equal length, so that no long context keeps the others waiting."""

import numpy as np
import numpy.typing as npt

from llama_wizard.memory import BLOCK_TOKENS

Integers = npt.NDArray[np.int32]

MOST_SPLITS = 16  # of one tile
# A tile is its first row, its tokens, its first position and its start in the block tables. An item adds its own
# number among the tile's splits, and their count. Two unused numbers keep items aligned.
ITEM_NUMBERS = 8
MERGE_NUMBERS = 4  # for a tile that was split: first row, tokens, first partial result, splits
_FEWEST_BLOCKS = 2  # in an item, so that merging does not cost more than splitting gains


def cut(tiles: Integers, window: int, spare: int) -> tuple[Integers, Integers]:
    """The items and the merges. It adds at most `spare` items, so there are at most twice as many partial results.

    `window` is 0 for full attention.
    """
    _, counts, positions, _ = tiles.T
    blocks = ((np.minimum(positions, window) if window else positions) + counts - 1) // BLOCK_TOKENS + 1
    share = max(-(-int(blocks.sum()) // spare), _FEWEST_BLOCKS)
    splits = np.minimum(-(-blocks // share), MOST_SPLITS)
    # Split tiles come first: they start soonest, and an item's number is then also that of its partial result.
    order = np.argsort(-splits, kind="stable")
    tiles, splits = tiles[order], splits[order]
    firsts = np.cumsum(splits) - splits
    items = np.zeros((splits.sum(), ITEM_NUMBERS), np.int32)
    items[:, :4] = tiles.repeat(splits, 0)
    items[:, 4] = np.arange(len(items)) - firsts.repeat(splits)
    items[:, 5] = splits.repeat(splits)
    merges = np.column_stack([tiles[:, :2], firsts, splits])[splits > 1]
    return items, merges.astype(np.int32)
