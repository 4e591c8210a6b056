"""Uniform sampling, as FedAvg does it."""

from dataclasses import dataclass

from flwr_kldselect.selection.request import Cohort, SelectionRequest


@dataclass(frozen=True)
class Random:
    """Draws clients uniformly. They train on all their data."""

    def choose(self, request: SelectionRequest) -> Cohort:
        return Cohort(request.rng.choice(request.candidates, request.max_clients, replace=False))
