"""A private node's turn: which samples it takes, and what it has paid for them."""

import os
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
from flwr.app import Message

from flwr_kldselect import protocol
from flwr_kldselect.client.ledger import TRAIN_EPSILON, Ledger
from flwr_kldselect.selection.counts import Floats, Ints, widen

NEEDS_THE_TWO_CALLS = (
    f"a node with {TRAIN_EPSILON} sends nothing but the reply of one_step to KLDSelect(OneStep())"
)


class Turn:
    """All that it decides follows from the noisy histogram and the quota, which are public."""

    def __init__(
        self, ledger: Ledger, quota: protocol.Quota | None, histogram: protocol.Histogram
    ) -> None:
        if quota is None or quota.turns is None or not quota.counts.any():
            raise protocol.MisuseError(NEEDS_THE_TWO_CALLS)
        if histogram.is_spent:
            raise protocol.MisuseError(protocol.BUDGET_SPENT)
        self._ledger, self._histogram, self._turns = ledger, histogram, quota.turns
        total, held = int(quota.counts.sum()), histogram.counts
        # What the node reports, since the size of its draw stays secret.
        self.size, self._is_booked = min(total, histogram.max_samples or total), False
        # Noise gives an absent class a few samples, and a quota for those would book the rate 1.
        self._rate = min(1.0, self.size / max(1, int(held.sum())))
        wanted = widen(quota.counts, len(held))[: len(held)] * (self.size / total)
        self._rates = np.minimum(self._rate, wanted / held.clip(1))

    def draw(self, labels: Ints) -> Ints:
        rates = widen(self._rates, int(labels.max(initial=0)) + 1)[labels]
        return np.flatnonzero(secret_uniform(len(labels)) < rates)

    def book(self) -> float:
        """Pay for the step, and return the noise for a sum of gradients of norm 1."""
        noise, self._is_booked = self._ledger.book(self._rate, self._turns), True
        return noise

    def outcome(self, reply: Message) -> tuple[float, protocol.Histogram]:
        """Return the epsilon so far and the histogram. Refuse a reply that is not the step's."""
        others = reply.content.array_records.keys() - {protocol.GRADIENT, protocol.STATISTICS}
        if others or not self._is_booked:
            raise protocol.MisuseError(NEEDS_THE_TWO_CALLS)
        return self._ledger.spent(), replace(self._histogram, is_spent=self._ledger.is_spent())


# Not in the message, where the server could set it.
current_turn = ContextVar[Turn | None]("turn", default=None)


def secret_uniform(count: int) -> Floats:
    """Return numbers strictly between 0 and 1, from the operating system's randomness."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52
