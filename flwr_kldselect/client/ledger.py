"""What a node has spent on private steps, by Opacus's accountant.

The costs are Rényi divergences of one order, which is fixed before the first step. So they add up
even though the server chooses each step after it has seen the last: Feldman and Zrnic, 2021.
"""

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from flwr_kldselect import protocol
from flwr_kldselect.checks import Number, Positive, check, check_real
from flwr_kldselect.client.privacy import EPSILON, NOISE_FILE, NUM_CLASSES, Privacy
from flwr_kldselect.files import atomic_write, locked

TRAIN_EPSILON, TRAIN_DELTA = LEDGER_KEYS = ("kldselect-train-epsilon", "kldselect-train-delta")
_Delta = Annotated[Number, Field(ge=1e-12, le=0.1)]
_ORDERS = [*np.arange(1.25, 8, 0.25).tolist(), *np.geomspace(8, 1024, 30).round().tolist()]
# A smaller share of the budget would buy nothing but noise.
_CRUMB = 1e-3
_MOST_TURNS = 10**6


class _Step(NamedTuple):
    rate: Positive
    noise: Positive
    cost: Positive


class _Book(BaseModel):
    format: Literal[1] = 1
    order: Annotated[Number, Field(gt=1)]
    steps: list[_Step]

    @property
    def cost(self) -> float:
        return math.fsum(step.cost for step in self.steps)


@dataclass(frozen=True)
class Ledger:
    """A node's whole budget for training, and the file beside its noise file that keeps count."""

    epsilon: float
    delta: float
    privacy: Privacy

    @classmethod
    def from_node_config(cls, config: Mapping[str, object], privacy: Privacy | None) -> Self | None:
        """Return the ledger, or None if the node asks for no private steps."""
        if not any(key in config for key in LEDGER_KEYS):
            return None
        if privacy is None or TRAIN_EPSILON not in config:
            needed = ", ".join((TRAIN_EPSILON, EPSILON, NUM_CLASSES, NOISE_FILE))
            raise ValueError(f"a private step needs all of these in the node config: {needed}")
        if find_spec("opacus") is None:
            raise ValueError(f"{TRAIN_EPSILON} needs the extra flwr-kldselect[private]")
        epsilon = check_real(TRAIN_EPSILON, config[TRAIN_EPSILON], 0.1, 100)
        return cls(epsilon, check(TRAIN_DELTA, config.get(TRAIN_DELTA, 1e-5), _Delta), privacy)

    @property
    def path(self) -> Path:
        return Path(f"{self.privacy.noise_file}.ledger")

    def spent(self) -> float:
        """Return the epsilon so far, the histogram's included."""
        book = self._read()
        training = book.cost + _overhead(book.order, self.delta) if book.steps else 0
        return self.privacy.most_spent + max(0.0, training)

    def is_spent(self) -> bool:
        return not self._left(self._read())

    def book(self, rate: float, turns: int) -> float:
        """Pay for a step that takes each sample with this chance, and return its noise.

        The noise is such that what is left lasts for so many steps, this one included.
        """
        with locked(self.path):
            book = self._read()
            if not (left := self._left(book)):
                raise protocol.MisuseError(protocol.BUDGET_SPENT)
            noise = _noise_for(left / min(turns, _MOST_TURNS), rate, book.order)
            book.steps.append(_Step(rate, noise, _cost(rate, noise, book.order)))
            with atomic_write(self.path) as file:
                file.write(book.model_dump_json().encode())
        return noise

    def _left(self, book: _Book) -> float:
        whole = self.epsilon - _overhead(book.order, self.delta)
        return left if (left := whole - book.cost) > _CRUMB * whole else 0

    def _read(self) -> _Book:
        try:
            return _Book.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            # The order at which the budget buys most, as a Gaussian's cost grows in step with it.
            order = max(_ORDERS, key=lambda a: (self.epsilon - _overhead(a, self.delta)) / a)
            return _Book(order=order, steps=[])
        except ValidationError:
            raise protocol.MisuseError(
                f"the ledger {self.path} is damaged, or of a later release. Restore it: without "
                "it, the whole budget would be spent again"
            ) from None


@functools.cache
def _overhead(order: float, delta: float) -> float:
    """Return what turns a Rényi divergence into an epsilon, by being added to it."""
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):  # that a single order is the range's end
        return float(get_privacy_spent(orders=order, rdp=0.0, delta=delta)[0])


def _cost(rate: float, noise: float, order: float) -> float:
    from opacus.accountants.analysis.rdp import compute_rdp

    found = float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=order))
    return max(found, 0) + 1e-12  # for the accountant's own rounding


def _noise_for(cost: float, rate: float, order: float) -> float:
    from scipy.optimize import brentq

    # Without sampling, the upper end would do. The least noise keeps the accountant's series short.
    least, most = 0.3, 2 * math.sqrt(order / (2 * cost))
    if _cost(rate, least, order) <= cost:
        return least
    root = brentq(lambda noise: _cost(rate, noise, order) - cost, least, most, rtol=1e-7)
    return float(root) * (1 + 1e-6)
