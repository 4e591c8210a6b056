"""A round of ``OneStep`` on private gradients, whose noise Shampoo would blow up."""

import math
from collections.abc import Sequence

import numpy as np

from flwr_kldselect.optimisers import step
from flwr_kldselect.optimisers.arrays import Arrays, Values
from flwr_kldselect.optimisers.descent import Track, pooled, trained_in
from flwr_kldselect.optimisers.pool import Contribution
from flwr_kldselect.protocol import GRADIENT

_MOMENTUM = 0.8
# Over a run, the noise moves each weight by about this much. Without noise, the rate stops here.
_DRIFT, _TOP_RATE = 0.1, 10.0


def descend(
    tracks: dict[str, Track],
    model: Arrays,
    shares: Sequence[tuple[float, Contribution]],
    rounds: int,
    share_left: float,
    heft: float,
) -> dict[str, Values]:
    """Return Nesterov's step, at a rate that follows from the noise.

    ``heft`` is the round's weight over that of a usual one.
    """
    noise = math.hypot(*(share * node.noise for share, node in shares))
    # A private node's samples have gradients of norm 1, and an exact one must not drown them.
    gradients = [
        (heft * share / (1 if node.noise else max(1, node.norm)), node.part(GRADIENT))
        for share, node in shares
    ]
    rate = share_left * _DRIFT / max(noise * math.sqrt(rounds / 3), _DRIFT / _TOP_RATE)
    changes = {}
    for name in trained_in(gradients):
        downhill = (1 - _MOMENTUM) * pooled(name, model[name], gradients)
        track = tracks[name] = tracks.get(name) or Track(step.init(model[name]))
        np.add(_MOMENTUM * track.state.momentum, downhill, out=track.state.momentum)
        changes[name] = rate * (downhill + _MOMENTUM * track.state.momentum)
    return changes
