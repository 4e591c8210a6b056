"""The form in which a part with memory hands it to the checkpoint, and gets it back."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flwr_kldselect.selection.counts import Table


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Values that JSON can hold, and arrays by name."""

    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of_table(cls, table: Table) -> Self:
        """Keep only a table's counts above zero. With many classes, few are."""
        places = np.flatnonzero(table != 0)
        arrays = {"places": places, "counts": table.ravel()[places]}
        return cls(
            {"shape": table.shape, "dtype": table.dtype.name},
            {n: a.astype(np.min_scalar_type(a.max(initial=0))) for n, a in arrays.items()},
        )

    def as_table(self) -> Table:
        """Return the table that ``of_table`` was given."""
        table: Table = np.zeros(self.facts["shape"], self.facts["dtype"])
        table.put(self.arrays["places"].astype(np.int64), self.arrays["counts"])
        return table


# By the name of the part.
Snapshots = dict[str, Snapshot]
