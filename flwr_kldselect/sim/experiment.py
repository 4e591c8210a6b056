"""The settings of one run."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from flwr_kldselect.checks import brief, check_choice, check_positive, check_real, check_whole
from flwr_kldselect.client.privacy import LEAST_EPSILON
from flwr_kldselect.selection.fedcbs import FedCBS
from flwr_kldselect.selection.fedentopt import FedEntOpt
from flwr_kldselect.selection.options import SELECTORS, SelectionOptions

_CHOICES = {
    "partition": ("iid", "dirichlet", "shards"),
    "model": ("cnn", "resnet18", "mlp"),
    "aggregator": ("fedavg", "fedprox", "fedavgm", "fedadam", "muon"),
    "selector": (*SELECTORS, "none"),
    "device": ("auto", "cpu", "cuda"),
}
_AT_LEAST_ONE = (
    "num-clients",
    "shards",
    "rounds",
    "evaluate-every",
    "epochs",
    "batch-size",
    "max-clients",
    "client-cpus",
)
_BUILT_IN_DATA = ("cifar10", "digits")
_ABOVE_ZERO = (
    "alpha",
    "tail",
    "learning-rate",
    "server-learning-rate",
    "adam-learning-rate",
    "adam-tau",
    "muon-learning-rate",
)
_AT_MOST_ONE = ("tail", "min-keep", "buffer-share", "dropout", "server-momentum", "adam-beta-2")
# These say where and on what a run happens, not what it computes.
_LOCAL = ("data-dir", "device", "client-cpus", "client-gpus")
FINAL_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One run. docs/experiments.md describes each field, under its kebab-case key."""

    dataset: str = "cifar10"
    data_dir: str = ""
    label_column: str = ""
    image_size: int = 0
    validation: int = 0

    num_clients: int = 100
    partition: str = "dirichlet"
    alpha: float = 0.1
    shards: int = 2
    tail: float = 1.0

    model: str = "cnn"
    rounds: int = 100
    evaluate_every: int = 5
    epochs: int = 1
    batch_size: int = 32
    learning_rate: float = 0.05
    logit_adjustment: float = 0.0

    aggregator: str = "fedavg"
    proximal_mu: float = 0.01
    server_learning_rate: float = 1.0
    server_momentum: float = 0.8
    adam_learning_rate: float = 0.005
    adam_beta_2: float = 0.99
    adam_tau: float = 0.001
    muon_learning_rate: float = 0.1
    muon_weight_decay: float = 0.5

    selector: str = "balanced"
    max_clients: int = SelectionOptions.max_clients
    kld_threshold: float = SelectionOptions.kld_threshold
    min_keep: float = SelectionOptions.min_keep
    quotas: bool = True
    oversampling: bool = False
    client_budget: int = 0
    round_budget: int = 0
    buffer_share: float = FedEntOpt.buffer_share
    exploration: float = FedCBS.exploration

    dropout: float = 0.0
    epsilon: float = 0.0
    seed: int = 0

    device: str = "auto"
    client_cpus: int = 1
    client_gpus: float = 0.25

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> Self:
        """Return the experiment for these kebab-case keys, or refuse a bad one."""
        return cls(**{key.replace("-", "_"): check_setting(key, v) for key, v in settings.items()})

    def identity(self) -> dict[str, object]:
        """Return the settings that decide the result."""
        settings = {name.replace("_", "-"): value for name, value in asdict(self).items()}
        return {key: value for key, value in settings.items() if key not in _LOCAL}

    def is_evaluated(self, server_round: int) -> bool:
        """Tell whether the model is tested after this round."""
        return server_round % self.evaluate_every == 0 or server_round > self.rounds - FINAL_ROUNDS


KEYS = {field.name.replace("_", "-"): field.type for field in fields(Experiment)}


def check_setting(key: str, value: object) -> Any:
    """Return a setting's value in the type of its field."""
    kind = KEYS[check_choice("key", key, KEYS)]
    if key in _CHOICES:
        return check_choice(key, value, _CHOICES[key])
    if kind is int:
        return check_whole(key, value, 1 if key in _AT_LEAST_ONE else 0)
    if kind is float:
        if key in _AT_MOST_ONE:
            check_real(key, value, 0, 1)
        if key == "epsilon" and value != 0:
            check_real("epsilon (or 0, for no noise)", value, LEAST_EPSILON)
        return check_positive(key, value) if key in _ABOVE_ZERO else check_real(key, value)
    if type(value) is not kind:
        wanted = "true or false" if kind is bool else "text in quotes"
        raise ValueError(f"{key} must be {wanted}, got {brief(value)}")
    # Any other name may be on the Hub, so only other spellings of these can be refused.
    if key == "dataset" and re.sub(r"[\W_]", "", str(value)).lower() in ("", *_BUILT_IN_DATA):
        check_choice(key, value, _BUILT_IN_DATA)
    return value
