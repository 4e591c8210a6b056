"""The divergence that a pool would have with each outsider added, as it grows."""

import numpy as np

from flwr_kldselect.selection.counts import Floats, Ints
from flwr_kldselect.selection.divergence import row_klds
from flwr_kldselect.selection.request import SelectionRequest


class ExactPool:
    """Takes a logarithm for each outsider and class, at every step."""

    def __init__(self, request: SelectionRequest, members: list[int], outsiders: Ints) -> None:
        held = request.target > 0 if request.width < len(request.target) else slice(None)
        self._target = request.target[held]
        self._offers = request.rows(outsiders)[:, held].astype(np.float64)
        self._pooled = request.rows(members).sum(axis=0)[held].astype(np.float64)

    def divergences(self) -> Floats:
        return row_klds(self._offers + self._pooled, self._target)

    def add(self, place: int) -> None:
        self._pooled += self._offers[place]


class RoughPool:
    """Stands in half of Rényi's divergence of order 2, which is the KL near the target.

    It needs only sums of squares, so a step is one product of a matrix and a vector.
    """

    def __init__(self, request: SelectionRequest, members: list[int], outsiders: Ints) -> None:
        scale = 1 / np.sqrt(np.where(request.target > 0, request.target, np.inf))
        self._offers = request.rows(outsiders).astype(np.float32) * scale.astype(np.float32)
        self._sizes = request.sizes[outsiders].astype(np.float64)
        self._squares = np.einsum("ij,ij->i", self._offers, self._offers).astype(np.float64)
        self._pooled = (request.rows(members).sum(axis=0) * scale).astype(np.float32)
        self._total = float(request.sizes[members].sum())

    def divergences(self) -> Floats:
        squares = self._squares + 2 * (self._offers @ self._pooled) + self._pooled @ self._pooled
        estimates: Floats = np.log(np.sqrt(squares) / (self._sizes + self._total))
        return estimates

    def add(self, place: int) -> None:
        self._pooled += self._offers[place]
        self._total += self._sizes[place]
