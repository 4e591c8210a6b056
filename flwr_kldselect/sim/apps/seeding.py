"""Seeding the global generators, which Flower's strategies and users' code draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from flwr_kldselect.torch.trials import undisturbed


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed them for a while. On the local engine, clients and server share one process."""
    with undisturbed():
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.manual_seed(seed)
        yield
