"""Finding running statistics, such as BatchNorm's, among a model's arrays."""

import itertools
import re
from collections.abc import Mapping

from flwr_kldselect.optimisers.arrays import Values

# PyTorch's, Keras's and Flax's names.
_NAME = re.compile(r"(running|moving)_(mean|var)|num_batches_tracked|batch_stats")


def is_named_statistic(name: str) -> bool:
    return bool(_NAME.search(name))


def statistics(arrays: Mapping[str, Values]) -> list[str]:
    """Return the names of running statistics. In a list of arrays, they are a generous guess."""
    if not all(name.isdigit() for name in arrays):
        return list(filter(is_named_statistic, arrays))
    # PyTorch and Keras list scale, shift, mean and variance, and PyTorch then a count.
    names = sorted(arrays, key=int)
    runs = [list(run) for _, run in itertools.groupby(names, lambda name: arrays[name].shape)]
    found: list[str] = []
    for run, following in itertools.zip_longest(runs, runs[1:]):
        count = following[:1] if following and arrays[following[0]].ndim == 0 else []
        variance = arrays[run[-1]]
        is_variance = variance.ndim == 1 and variance.any() and variance.min() >= 0
        if is_variance and len(run) >= (2 if count else 4):
            found += [*run[-2:], *count]
    return found
