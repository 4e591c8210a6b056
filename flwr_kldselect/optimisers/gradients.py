"""Recognising an update that is not one step along the gradient.

A false alarm ends a sound run, so only clear evidence counts.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from flwr_kldselect.checks import brief
from flwr_kldselect.optimisers.arrays import Values, is_layer, to_matrix
from flwr_kldselect.optimisers.changes import precision_of
from flwr_kldselect.optimisers.statistics import statistics

# The sample: so many changed layers, and so many places along each of their axes.
_LAYERS, _PLACES = 5, 32
_FEWEST_CHANGES = 32
# A step's weight decay takes at most this share of a weight.
_DECAY = 1e-3


def why_no_gradient(sent: Mapping[str, Values], update: Mapping[str, Values]) -> str | None:
    """Return the cause and the remedy, if the update is clearly no step of plain SGD."""
    shared = {
        n: a for n, a in sent.items() if n in update and a.size and a.shape == update[n].shape
    }
    with np.errstate(all="ignore"):  # a mask may hold -inf
        if name := _updated_statistic(shared, update):
            return (
                f"BatchNorm updated its statistics (array {brief(name)}), so it normalised by the "
                "node's own skewed batch: use GroupNorm, keep BatchNorm in eval mode, or leave "
                "local_steps unset"
            )
        layers = (n for n, a in shared.items() if is_layer(a.shape) and update[n].dtype.kind == "f")
        verdicts = (_is_sign_step(shared[name], update[name]) for name in layers)
        votes = list(itertools.islice((v for v in verdicts if v is not None), _LAYERS))
    if 2 * sum(votes) > len(votes):
        return (
            "nearly all weights moved equally far, as in a first step of Adam or RMSprop, which "
            "keeps only the gradient's signs: train with plain SGD, or leave local_steps unset"
        )
    return None


def _sample(sent: Values, update: Values) -> tuple[Values, Values, float]:
    """Return some of the weights as the node held them, their changes, and its floats' spacing."""
    places = tuple(slice(None, None, -(-size // _PLACES)) for size in sent.shape)
    before, after = (np.atleast_1d(a[places].real).astype(float) for a in (sent, update))
    precision = precision_of(after.astype(np.float16) if update.itemsize == 2 else after)
    before = precision.rounded(before).astype(float)
    return before, np.where(after == before, 0, after - before), precision.spacing


def _updated_statistic(sent: Mapping[str, Values], update: Mapping[str, Values]) -> str | None:
    for name in statistics(sent):
        change = _sample(sent[name], update[name])[1]
        # Statistics of real data do not all move alike.
        is_changed = np.ptp(change) > 1e-3 * abs(change).max()
        if is_changed and _is_batch_norm(name, sent, update):
            return name
    return None


def _is_batch_norm(name: str, sent: Mapping[str, Values], update: Mapping[str, Values]) -> bool:
    """Rule out what only looks like a statistic of BatchNorm."""
    if not name.isdigit():
        # PyTorch's InstanceNorm has the same names, but counts no batches.
        count = name.rpartition("running_")[0] + "num_batches_tracked"
        return count not in sent or bool((update[count] > sent[count]).any())
    count = str(int(name) + 1)
    if count in sent and sent[count].ndim == 0:
        return bool(update[count] == np.trunc(sent[count]) + 1)
    # Keras has no count. Of its four arrays, only the scale and the variance are positive.
    four = [sent.get(str(int(name) - back), np.empty(0)) for back in (3, 2, 1, 0)]
    if any(array.shape != sent[name].shape for array in four):
        return False
    is_positive = [bool(np.mean(array > 0) > 0.9) for array in four]
    is_fresh = not four[2].any() and (four[3] == 1).all()
    return is_positive == [True, False, False, True] and (is_fresh or sent[name].size >= 16)


def _is_sign_step(sent: Values, update: Values) -> bool | None:
    """Tell whether a layer's weights moved equally far, both ways. None if too few moved."""
    weights, change, spacing = _sample(sent, update)
    size = abs(change)
    decay = _DECAY * abs(weights) * (change * weights < 0)
    is_moved = size > decay
    if np.count_nonzero(is_moved) < _FEWEST_CHANGES:
        return None
    usual, rounding = np.median(size[is_moved]), spacing * abs(weights)
    if (size > 1.5 * usual + rounding + decay).any():
        return False
    is_exact = is_moved & (rounding < 0.1 * usual)
    is_usual = is_exact & (abs(size - usual) < 0.1 * usual)
    if np.count_nonzero(is_usual) < max(_FEWEST_CHANGES, 0.7 * np.count_nonzero(is_exact)):
        return False
    signs = to_matrix(np.sign(change * is_usual))
    if not signs.min() < 0 < signs.max():
        return False
    # One sample of binary features has such a gradient: with two outputs, or at equal weights.
    could_be_sample = min(signs.any(axis=axis).sum() for axis in (0, 1)) < 3 or not np.ptp(weights)
    has_one_pattern = (abs(signs @ signs.T) == abs(signs) @ abs(signs).T).all()
    return not (could_be_sample and has_one_pattern)
