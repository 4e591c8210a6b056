"""Keeping one odd node from taking over a round, and leaving honest rounds exact."""

import math
from collections.abc import Sequence

import numpy as np

from flwr_kldselect.optimisers.arrays import Arrays, Values, is_layer, matrix_shape
from flwr_kldselect.optimisers.changes import change_norm

# In multiples of the usual norm: scaled down to the first, and perhaps set aside past the second.
LIMIT, _FAR = 3, 8
# So many weights of each layer are remembered, for so many earlier models.
_PLACES, _MODELS = 64, 32


def screen(
    sent: Arrays, updates: Sequence[Arrays], weights: Values, history: Arrays
) -> tuple[Values, Arrays]:
    """Return what to multiply each update by, 0 to set it aside, and the new history."""
    floats = [n for n in sent if all(m[n].dtype.kind == "f" for m in (sent, *updates))]
    layers = [name for name in floats if is_layer(sent[name].shape)]
    own = np.array([_norm(sent[name]) for name in floats])
    changes = np.array([[change_norm(sent[n], u[n], n in layers) for n in floats] for u in updates])
    factors, usual = np.ones(len(updates)), np.array(history.get("norms", [0.0, 0.0]))
    # The layers by themselves too, since large changes of statistics would hide theirs.
    for part, is_in in enumerate((np.isin(floats, layers), np.ones(len(floats), bool))):
        norms, size = (np.linalg.norm(x[..., is_in], axis=-1) for x in (changes, own))
        found, usual[part] = by_norm(norms, weights, size, usual[part])
        factors = np.minimum(factors, found)

    # In a narrow layer, an honest step may well lead back to an earlier model.
    wide = [name for name in layers if min(matrix_shape(sent[name].shape)) >= 4]
    now, *replies = (_sample(model, wide) for model in (sent, *updates))
    earlier = history.get("models", np.empty((0, 0)))
    earlier = earlier if earlier.shape[1] == len(now) else np.empty((0, len(now)), now.dtype)
    factors[_is_stale(np.array(replies), now, earlier)] = 0
    if len(earlier) == _MODELS:
        earlier = np.delete(earlier, slice(1, _MODELS // 2, 2), axis=0)
    return factors, {"norms": usual, "models": np.vstack([earlier, now])}


def by_norm(norms: Values, weights: Values, size: float, usual: float) -> tuple[Values, float]:
    """Return the factors, and the usual norm for the next round."""
    quartile = upper_quartile(norms)
    # A light update counts for little, and a heavy one may have taken more steps.
    shares = weights / np.median(weights)
    allowance = (max(usual, quartile) or math.inf) * np.maximum(shares, 1 / shares)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = np.minimum(1, LIMIT * allowance / norms)
    # Only what replaces the model is set aside. A large step keeps a say, and so can shrink.
    factors[~np.isfinite(norms) | (norms > np.maximum(_FAR * allowance, size / 2))] = 0
    return factors, next_usual(usual, quartile)


def upper_quartile(norms: Values) -> float:
    """Return a large norm that is not the largest, or 0 if there are not two."""
    ranked = np.sort(norms[np.isfinite(norms) & (norms > 0)])[::-1]
    return float(ranked[max(1, len(ranked) // 4)]) if len(ranked) > 1 else 0.0


def next_usual(usual: float, quartile: float) -> float:
    """Return the usual norm: the largest upper quartile of any round so far.

    It never falls, since a rare class keeps a large gradient when the others' have vanished. It
    at most doubles, since one round with many odd nodes must not make them usual.
    """
    return max(usual, min(quartile, 2 * usual or math.inf))


def _is_stale(replies: Values, now: Values, earlier: Values) -> Values:
    """Tell which replies are far from the model that was sent, and near an earlier one."""
    with np.errstate(all="ignore"):
        away = np.linalg.norm(replies - now, axis=1)
        back = [np.linalg.norm(earlier - r, axis=1).min(initial=math.inf) for r in replies]
    is_far = (away > 2 * np.sort(away)[(len(away) - 1) // 2]) & (away > 2 * np.array(back))
    return np.asarray(is_far & (np.count_nonzero(replies != now, axis=1) >= _PLACES // 2))


def _sample(model: Arrays, names: Sequence[str]) -> Values:
    parts = [np.empty(0)]
    for array in (model[name] for name in names):
        # Steps of the golden ratio fall in every row and column alike.
        places = np.arange(min(array.size, _PLACES)) * 0.6180339887 % 1 * array.size
        parts.append(array.flat[places.astype(int)].real)
    with np.errstate(over="ignore"):
        return np.nan_to_num(np.concatenate(parts).astype(np.float32), posinf=0, neginf=0)


def _norm(array: Values) -> float:
    norm = change_norm(np.broadcast_to(np.float32(0), array.shape), array)
    return norm if math.isfinite(norm) else 0.0  # a mask of -inf
