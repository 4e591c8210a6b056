"""One array's step, as functions of an explicit state."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flwr_kldselect.optimisers.arrays import (
    Arrays,
    Values,
    add_multiple,
    from_matrix,
    is_layer,
    to_matrix,
)

MOMENTUM = 0.8


class State(NamedTuple):
    """What is remembered of one array. ``factors`` are Shampoo's, by block and side."""

    momentum: Values
    factors: Arrays


class Method(NamedTuple):
    """``update(change, is_touched, state, momentum, longest_block)`` works on matrices.

    It writes the step at a rate of 1 over ``change``, and returns the new state, in the memory
    of the old one. That saves a layer's size.
    """

    update: Callable[[Values, Values, State, float, int], State]
    longest_block: Callable[[Arrays], int]
    steps_vectors: bool


def init(weights: Values) -> State:
    return State(np.zeros(weights.shape, np.promote_types(weights.dtype, np.float32)), {})


def direction(
    method: Method, state: State, change: Values, is_touched: Values, momentum: float, block: int
) -> State:
    """Do as ``Method.update`` does, for a state in the array's own shape."""
    shape, known = state.momentum.shape, to_matrix(state.momentum.astype(change.dtype, copy=False))
    change *= is_touched
    state = method.update(change, is_touched, state._replace(momentum=known), momentum, block)
    return state._replace(momentum=from_matrix(state.momentum, shape))


def displacement(weights: Values, step: Values, mask: Values, rate: float, decay: float) -> Values:
    """Return what to add to the weights, written over ``step``. Outside the mask it is 0."""
    if is_layer(weights.shape):
        with np.errstate(invalid="ignore"):
            add_multiple(step, -decay, to_matrix(weights))
    step *= rate
    step[~mask] = 0
    return from_matrix(step, weights.shape)
