"""A differentially private histogram, under settings that only the node controls."""

import hashlib
import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from flwr_kldselect.checks import check_real, check_whole
from flwr_kldselect.files import atomic_write
from flwr_kldselect.protocol import MAX_CLASSES
from flwr_kldselect.selection.counts import Ints

EPSILON = "kldselect-epsilon"
NUM_CLASSES = "kldselect-num-classes"
NOISE_FILE = "kldselect-noise-file"
MAX_RELEASES = "kldselect-max-releases"
LEAST_EPSILON = 1e-4
PRIVACY_KEYS = (EPSILON, NUM_CLASSES, NOISE_FILE, MAX_RELEASES)
_FORMAT = 1


@dataclass(frozen=True)
class Privacy:
    epsilon: float
    num_classes: int
    noise_file: Path
    max_releases: int

    @classmethod
    def from_node_config(cls, config: Mapping[str, object]) -> Self | None:
        """Return the settings, or None if the node asks for no noise."""
        if not any(key in config for key in PRIVACY_KEYS):
            return None
        for key in (EPSILON, NUM_CLASSES, NOISE_FILE):
            if key not in config:
                raise ValueError(f"a noisy histogram also needs {key} in the node config")
        return cls(
            epsilon=check_real(EPSILON, config[EPSILON], LEAST_EPSILON),
            num_classes=check_whole(NUM_CLASSES, config[NUM_CLASSES], 1, MAX_CLASSES),
            noise_file=Path(str(config[NOISE_FILE])).expanduser(),
            max_releases=check_whole(MAX_RELEASES, config.get(MAX_RELEASES, 1), 1),
        )

    def release(self, counts: Ints) -> Ints:
        """Return noisy counts, drawing new noise only for new data, within the limit."""
        digest = hashlib.sha256(counts.astype("<i8").tobytes()).hexdigest()
        releases = self._read()
        if digest not in releases and len(releases) < self.max_releases:
            is_first = not releases
            releases[digest] = add_noise(counts, self.epsilon)
            try:
                self._write(releases, is_first)
            except FileExistsError:
                releases = self._read()  # another process drew first
        return releases.get(digest, list(releases.values())[-1])

    @property
    def most_spent(self) -> float:
        """Return the epsilon of all the releases that are allowed. Their number is private."""
        return self.epsilon * self.max_releases

    def _read(self) -> dict[str, Ints]:
        try:
            stored = json.loads(self.noise_file.read_bytes())
            settings = (stored["format"], stored["epsilon"], stored["num-classes"])
            releases = {
                digest: np.array([check_whole("count", n, 0) for n in counts], dtype=np.int64)
                for digest, counts in stored["releases"].items()
            }
            is_whole = {len(r) for r in releases.values()} == {stored["num-classes"]}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            problem = "is damaged"
        elif settings != (_FORMAT, self.epsilon, self.num_classes):
            problem = "has format {}, epsilon {} and {} classes, unlike this node".format(*settings)
        else:
            return releases
        raise ValueError(
            f"the noise file {self.noise_file} {problem}. Restore it, or delete it to "
            "draw new noise, which spends epsilon again"
        )

    def _write(self, releases: dict[str, Ints], is_first: bool) -> None:
        stored = {
            "format": _FORMAT,
            "epsilon": self.epsilon,
            "num-classes": self.num_classes,
            "releases": {digest: counts.tolist() for digest, counts in releases.items()},
        }
        with atomic_write(self.noise_file, replace=not is_first) as file:
            file.write(json.dumps(stored).encode())


def add_noise(counts: Ints, epsilon: float) -> Ints:
    """Return counts that are ε-private for adding or removing one sample."""
    source = random.SystemRandom()
    # The difference of two geometric draws is discrete Laplace noise. Being whole,
    # it has no low-order bits that could give the count away.
    noise = [int(source.expovariate(epsilon)) - int(source.expovariate(epsilon)) for _ in counts]
    return np.maximum(counts + np.array(noise, dtype=np.int64), 0)
