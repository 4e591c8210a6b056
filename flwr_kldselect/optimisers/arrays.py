"""Layers as matrices, and arithmetic on them that needs little extra memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
Arrays = Mapping[str, Values]

_WIDEST_WINDOW = 11
_PIECE_SIZE = 2**19


def is_layer(shape: Sequence[int]) -> bool:
    """Tell whether an array is a matrix or a kernel."""
    return sum(size > 1 for size in shape) > 1 and 0 not in shape


def _layout(shape: Sequence[int]) -> tuple[list[int], int]:
    """Return an order of a layer's axes, and how many of them make a matrix's rows.

    A kernel is (outputs, inputs, *window) in PyTorch, and (*window, inputs, outputs) in Keras
    and JAX. Both give the same matrix, up to the order of its entries within a block.
    """
    axes = list(range(len(shape)))
    long = [axis for axis in axes if shape[axis] > 1]
    if len(long) < 2:
        return axes, 0
    ends = 1 + (len(shape) > 3)
    first, last = max(shape[:ends]), max(shape[-ends:])
    if len(shape) > 2 and first != last and max(first, last) > _WIDEST_WINDOW:
        order = axes if first > last else [axes[-1], axes[-2], *axes[:-2]]
        return order, 1 + min(map(order.index, long))
    if len(long) == 2:
        return axes, 1 + long[0]
    # Either end could be the window, so the choice must not depend on which it is.
    by_size = sorted(axes, key=lambda axis: (list(shape).count(shape[axis]) > 1, -shape[axis]))
    if list(shape).count(shape[by_size[0]]) == 1 < shape[by_size[0]]:
        return by_size, 1
    return (axes, 2) if len(shape) == 4 else (axes[1::2] + axes[::2], len(shape) // 2)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return an array's shape as a matrix. A vector is one row."""
    order, count = _layout(shape)
    rows = math.prod(shape[axis] for axis in order[:count])
    return rows, math.prod(shape) // rows


def to_matrix(layer: Values) -> Values:
    """Return a layer as a matrix, which is a view where it can be."""
    return layer.transpose(_layout(layer.shape)[0]).reshape(matrix_shape(layer.shape))


def from_matrix(matrix: Values, shape: Sequence[int]) -> Values:
    order = _layout(shape)[0]
    layer = matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    return np.asarray(layer, order="C")


def blocks(length: int, longest: int) -> list[slice]:
    """Cut a side into the fewest even blocks that are no longer than ``longest``."""
    count = -(-length // longest)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def pieces(values: Values) -> list[slice]:
    """Cut an array's first axis, so that arithmetic on a piece needs little extra memory."""
    return blocks(len(values), max(1, _PIECE_SIZE // math.prod(values.shape[1:])))


def add_multiple(values: Values, factor: float, other: Values) -> None:
    values, other = np.atleast_1d(values, other)
    for piece in pieces(values):
        values[piece] += factor * other[piece]


def transform(rows: Values, *matrices: Values) -> None:
    """Multiply from the left by each matrix in turn, in place."""
    for piece in pieces(rows.T):
        product = rows[:, piece]
        for matrix in matrices:
            product = matrix @ product
        rows[:, piece] = product
