"""Calling the wrapped strategy's aggregation so that one round cannot end the run."""

from collections.abc import Callable
from typing import TypeVar

from flwr_kldselect.flower.compatibility import needed_updates
from flwr_kldselect.log import logger

_Outcome = TypeVar("_Outcome")
# So many failures in a row are a bug in the app, which must not stay hidden.
_MAX_FAILURES = 3


class GuardedAggregation:
    """Gives no result, so that the model is kept, when aggregation cannot work."""

    def __init__(self, strategy: object) -> None:
        self._needed = needed_updates(strategy)
        self._failures = 0

    def __call__(self, num_updates: int, aggregate: Callable[[], _Outcome]) -> _Outcome | None:
        if num_updates < self._needed:
            if num_updates:
                logger.warning(
                    "KLDSelect: the wrapped strategy needs %d updates, but found %d. "
                    "The model is kept",
                    self._needed,
                    num_updates,
                )
            return None
        try:
            outcome = aggregate()
        except Exception:
            self._failures += 1
            if self._failures >= _MAX_FAILURES:
                raise
            logger.warning("KLDSelect: aggregation failed. The model is kept", exc_info=True)
            return None
        self._failures = 0
        return outcome
