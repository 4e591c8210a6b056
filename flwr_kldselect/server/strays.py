"""Telling classes from stray labels, when ``num_classes`` is not given."""

from collections.abc import Mapping

import numpy as np

from flwr_kldselect.selection.counts import Ints, Mask
from flwr_kldselect.server.outcome import NodeId

# Fewer unheld or unshared classes than this are never suspect.
_TOLERATED = 32
_GAP_PER_CLASS = 16
_ALWAYS_A_GAP = 1000
_REMEDY = "If that is right, pass num_classes to KLDSelect"


def find_strays(batch: Mapping[NodeId, Ints], known: Mask) -> dict[NodeId, str]:
    """Return the nodes whose labels do not fit the others', each with the cause.

    ``known`` marks the classes that accepted nodes hold, which stay classes.
    """
    labels = {node_id: np.flatnonzero(counts) for node_id, counts in batch.items()}
    holders = np.bincount(np.concatenate([np.flatnonzero(known), *labels.values()]))
    num_held = np.count_nonzero(holders)
    strays = {}
    for node_id, own in labels.items():
        if len(own) > _TOLERATED:
            unshared = np.count_nonzero(holders[own] == 1)
            if unshared < num_held and unshared > _TOLERATED + 2 * (num_held - unshared):
                holders[own] -= 1
                strays[node_id] = (
                    f"it alone holds {unshared:,} classes, and all other nodes "
                    f"together {num_held - unshared:,}. {_REMEDY}"
                )
    limit = _first_gap(np.flatnonzero(holders), len(known))
    for node_id, own in labels.items():
        if node_id not in strays and len(own) and own[-1] >= limit:
            strays[node_id] = (
                f"it holds the label {own[own >= limit][0]}, far beyond the classes "
                f"0 to {limit - 1}. {_REMEDY}"
            )
    return strays


def find_loner(batch: Mapping[str, Ints], known: Mask) -> str:
    """Describe a highest label that stands apart, but too near to be refused outright."""
    labels = {name: np.flatnonzero(counts) for name, counts in batch.items()}
    held = np.unique(np.concatenate([np.flatnonzero(known), *labels.values()]))
    if len(held) < 2 or held[-1] == held[-2] + 1 or 2 * len(held) <= held[-2]:
        return ""
    holder = next(name for name, own in labels.items() if held[-1] in own)
    return (
        f"{holder} holds the label {held[-1]}, and the next lower one anywhere is "
        f"{held[-2]}. It counts as a class. If it is a stray, pass num_classes to KLDSelect"
    )


def _first_gap(held: Ints, least: int) -> int:
    """Return where the classes end, and a few labels far away begin."""
    gaps = np.diff(held)
    below = np.arange(1, len(held))
    is_dense = 2 * below > held[:-1]
    is_wide = gaps > np.maximum(_TOLERATED, _GAP_PER_CLASS * (len(held) - below))
    is_end = ((is_dense & is_wide) | (gaps > _ALWAYS_A_GAP)) & (held[1:] >= least)
    last = held[is_end.argmax()] if is_end.any() else held.max(initial=0)
    return max(int(last) + 1, least)
