"""Helpers for PyTorch clients. Nothing else in the core imports torch."""

from collections.abc import Hashable, Iterator, Sequence, Sized
from typing import TypeVar

import numpy as np

from flwr_kldselect.checks import check_real
from flwr_kldselect.client.labels import Labels, as_class_numbers
from flwr_kldselect.client.sampler import Instructions, QuotaSampler

try:
    import torch
    from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "flwr_kldselect.torch needs PyTorch: pip install torch", name=error.name
    ) from error

__all__ = ["LogitAdjustedLoss", "with_quota"]

_Sample = TypeVar("_Sample")
_LOADER_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)


def with_quota(
    loader: DataLoader[_Sample],
    message: Instructions,
    labels: Labels,
    *,
    classes: Sequence[Hashable] | None = None,
) -> DataLoader[_Sample]:
    """Return a loader like ``loader`` that yields the round's quota.

    Its ``dataset`` is a ``Subset``, so ``len(loader.dataset)`` is the right
    ``num-examples``. It reshuffles for each epoch and drops nothing, whatever
    ``shuffle``, ``sampler`` and ``drop_last`` were. BatchNorm fails on a batch of one,
    so a last such batch joins the one before it, and a quota of one sample is doubled.
    If the server sent ``local_steps``, an epoch has so many batches, whatever ``batch_size`` was.

    Parameters
    ----------
    loader : DataLoader
        A loader with a ``batch_size``, over the whole of an indexable data set.
    message, labels, classes
        As for ``QuotaSampler``.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"with_quota takes a DataLoader, got a {type(loader).__name__}")
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise ValueError("with_quota needs a data set with a length and indexing")
    if loader.batch_size is None:
        raise ValueError(
            "with_quota needs a loader with a batch_size. To batch in your own way, "
            "build on QuotaSampler"
        )
    if isinstance(loader.sampler, Sized) and len(loader.sampler) != len(dataset):
        raise ValueError(
            f"the loader samples {len(loader.sampler)} of its data set's {len(dataset)} "
            "items, and a quota would reach the others too. Load from a Subset instead"
        )
    numbers = as_class_numbers(labels, classes)
    if len(numbers) != len(dataset):
        raise ValueError(
            f"got {len(numbers)} labels for a data set of {len(dataset)} samples. Pass "
            "the labels of this loader's data set, after any train/test split"
        )
    sampler = QuotaSampler(message, numbers)
    positions = _Positions(sampler)
    rebuilt = DataLoader(
        Subset(dataset, positions.indices.tolist()),
        batch_size=loader.batch_size,
        sampler=positions,
        **{name: getattr(loader, name) for name in _LOADER_SETTINGS if hasattr(loader, name)},
    )
    # Passing it to the constructor would blank `batch_size`, which training code reads.
    vars(rebuilt)["batch_sampler"] = (
        _Steps(sampler, positions)
        if sampler.local_steps
        else _Batches(positions, loader.batch_size)
    )
    return rebuilt


class _Positions(Sampler[int]):
    """The sampler's order, as positions in its sorted indices."""

    def __init__(self, sampler: QuotaSampler) -> None:
        self._sampler = sampler
        self.indices = np.sort(sampler.indices)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        yield from np.searchsorted(self.indices, list(self._sampler)).tolist()


class _Batches(Sampler[list[int]]):
    """Batches of a fixed size that never end with a single sample."""

    def __init__(self, positions: _Positions, batch_size: int) -> None:
        self._positions = positions
        self._batch_size = batch_size
        total = len(positions)
        self._starts = range(0, total, batch_size)
        if total > 1 and total % batch_size == 1:
            self._starts = self._starts[:-1]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self._positions)
        if len(order) == 1 and self._batch_size > 1:
            order *= 2
        for start in self._starts:
            is_last = start == self._starts[-1]
            yield order[start : None if is_last else start + self._batch_size]


class _Steps(Sampler[list[int]]):
    """As many batches as the server asked for."""

    def __init__(self, sampler: QuotaSampler, positions: _Positions) -> None:
        self._sampler = sampler
        self._indices = positions.indices

    def __len__(self) -> int:
        return min(self._sampler.local_steps or 1, len(self._sampler))

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self._sampler.batches():
            # Doubling a lone sample spares BatchNorm, and leaves a mean loss as it is.
            yield np.searchsorted(self._indices, batch).tolist() * (2 if len(batch) == 1 else 1)


class LogitAdjustedLoss(torch.nn.Module):
    """Cross-entropy that discounts the skew of this round's local samples.

    It adds ``strength * log(count + 1)`` of each class to the logits, so the model
    need not learn the local class shares. Use it for training only.

    Parameters
    ----------
    message, labels, classes
        As for ``QuotaSampler``. Without a quota, all the labels are counted.
    strength : float (default: 1.0)
        0 gives plain cross-entropy.

    References
    ----------
    A. K. Menon et al., "Long-tail learning via logit adjustment", ICLR 2021.
    """

    def __init__(
        self,
        message: Instructions,
        labels: Labels,
        *,
        classes: Sequence[Hashable] | None = None,
        strength: float = 1.0,
    ) -> None:
        super().__init__()
        counts = QuotaSampler(message, labels, classes=classes).class_counts
        offsets = check_real("strength", strength) * np.log1p(np.trim_zeros(counts, "b"))
        self._offsets = torch.from_numpy(offsets)

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the mean loss for logits of shape (batch, classes)."""
        if logits.ndim != 2:
            raise ValueError(f"logits must be batch x classes, got shape {tuple(logits.shape)}")
        missing = logits.shape[-1] - len(self._offsets)
        if missing < 0:
            raise ValueError(
                f"the model has {logits.shape[-1]} outputs, but the samples include "
                f"class {len(self._offsets) - 1}"
            )
        self._offsets = torch.nn.functional.pad(self._offsets, (0, missing)).to(logits)
        return torch.nn.functional.cross_entropy(logits + self._offsets, targets)
