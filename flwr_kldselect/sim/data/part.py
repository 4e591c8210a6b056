"""What every reader of data returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flwr_kldselect.selection.counts import Ints, Mask

Pixels = NDArray[np.uint8]


class Clients(NamedTuple):
    """Each sample's natural client, as a place among the clients' names."""

    numbers: Ints
    names: list[str]


@dataclass(frozen=True)
class Part:
    """The training part of a data set, or its test part."""

    inputs: NDArray[Any]  # images (count x height x width x channels), or a table
    labels: NDArray[Any]  # class numbers or names
    clients: Clients | None = None
    # For a table, the columns whose numbers stand for categories. Others are NaN where missing.
    is_category: Mask | None = None
