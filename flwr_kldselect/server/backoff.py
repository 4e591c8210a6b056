"""Resting nodes that fail, for longer each time."""

import logging
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from flwr_kldselect.log import logger

_Subject = TypeVar("_Subject", bound=Hashable)
_MAX_DOUBLINGS = 7


class Backoff(Generic[_Subject]):
    """Rests a node for 2, 4, ... 128 rounds, until it succeeds once."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        # For each subject: its failures in a row, and the last round of its rest.
        self.records: dict[_Subject, tuple[int, int]] = {}

    def fail(self, subject: _Subject, now: int, name: str, cause: str) -> None:
        """Start a rest. Only the first failure in a row is a warning."""
        failures = self.records.get(subject, (0, 0))[0] + 1
        rounds = 2 ** min(failures, _MAX_DOUBLINGS)
        self.records[subject] = (failures, now + rounds)
        logger.log(
            logging.WARNING if failures == 1 else logging.DEBUG,
            "KLDSelect: %s is set aside for %d rounds after %s: %s",
            name,
            rounds,
            self._activity,
            cause,
        )

    def succeed(self, subject: _Subject) -> None:
        """Clear the subject's record."""
        self.records.pop(subject, None)

    def recall(self) -> None:
        """End every rest now. Another failure still makes for a longer one."""
        self.records = {subject: (failures, 0) for subject, (failures, _) in self.records.items()}

    def resting(self, now: int) -> set[_Subject]:
        """Return the subjects that are at rest in this round."""
        return {subject for subject, (_, until) in self.records.items() if now <= until}

    def keep_only(self, is_kept: Callable[[_Subject], bool]) -> None:
        """Drop the records of subjects that are gone."""
        self.records = {s: record for s, record in self.records.items() if is_kept(s)}
