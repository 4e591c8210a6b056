"""Correcting a model's logits for the class shares that it will meet."""

import numpy as np

from flwr_kldselect.selection.counts import Floats

# How far a model leans to the classes with more distinct samples, however even its batches.
_LEAN = 0.5
# Stands in for a share of 0, so that every offset is finite.
_LEAST_SHARE = 1e-9


def logit_offsets(wanted: Floats, trained: Floats, held: Floats) -> Floats:
    """Return what to add to the logits, from each class's weight, trained and held samples.

    The first term is Bayes' rule, from the shares that were trained to those wanted. The second
    makes up for the lean. It vanishes for the federation's own shares, which the lean suits.
    """
    is_trained = trained > 0
    wanted, trained, held = (
        np.log(np.maximum(x / x.sum(), _LEAST_SHARE))
        for x in (wanted, trained, np.maximum(held, 1))
    )
    offsets = wanted - trained + _LEAN * (wanted - held)
    # The model knows nothing of a class that it never saw, so that gets no help.
    offsets[~is_trained] = offsets[is_trained].min()
    centred: Floats = offsets - np.median(offsets[is_trained])
    return centred
