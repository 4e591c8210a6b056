"""What each of Flower's strategies needs under KLDSelect, and where they clash.

Strategies are recognised by class name, which is the same in both of Flower's APIs.
"""

from flwr_kldselect.flower.inner import is_built_in, layers, setting
from flwr_kldselect.log import logger
from flwr_kldselect.server.options import ServerOptions

_IGNORE_WEIGHTS = ("FedMedian", "FedTrimmedAvg", "Bulyan", "QFedAvg", "FedXgbBagging")
_ONLY_READ_UPDATES = (
    "FedAvg",
    "FedProx",
    "FedAvgM",
    "FedAdam",
    "FedAdagrad",
    "FedYogi",
    "ServerMuon",
)
_DISCARD_UPDATES = ("Krum", "MultiKrum", "FedXgbCyclic")


def reconcile(strategy: object, options: ServerOptions) -> None:
    """Refuse or warn about clashes, and raise ``min_clients`` to what the strategy needs."""
    names = _class_names(strategy)
    if "KLDSelect" in names:
        raise ValueError("KLDSelect cannot wrap another KLDSelect")
    if setting(strategy, "accountant", None) is not None:
        raise ValueError(
            "a privacy accountant needs a fixed cohort with equal weights, and "
            "KLDSelect gives neither: its epsilon would be wrong"
        )
    needed = needed_updates(strategy)
    if needed > options.seats:
        raise ValueError(
            f"the wrapped strategy needs {needed} updates a round (4f+3 for Bulyan, "
            f"num_sampled_clients for privacy noise), but max_clients and round_budget "
            f"allow {options.seats}"
        )
    options.min_clients = max(options.min_clients, needed)
    if setting(strategy, "num_sampled_clients", 0):
        logger.warning(
            "KLDSelect: Flower's differential privacy wrappers assume uniformly sampled "
            "clients of equal weight. Here both depend on the data, so the usual "
            "guarantee does not hold"
        )
    for name in _IGNORE_WEIGHTS:
        if name in names:
            logger.warning(
                "KLDSelect: %s ignores num-examples, so the aggregate is not balanced as "
                "the quotas are",
                name,
            )
    if discarding := [name for name in _DISCARD_UPDATES if name in names]:
        logger.warning(
            "KLDSelect: %s keeps only some of a round's updates, so the aggregate is not "
            "balanced as the quotas are",
            discarding[0],
        )


def needed_updates(strategy: object) -> int:
    """Return the fewest updates that the strategy can aggregate."""
    # Privacy noise is scaled to num_sampled_clients, and too weak for fewer.
    needed: int = setting(strategy, "num_sampled_clients", 1)
    if "Bulyan" in _class_names(strategy):
        faulty = max(setting(strategy, f"num_malicious_{n}", 0) for n in ("nodes", "clients"))
        needed = max(needed, 4 * faulty + 3)
    return needed


def clips_updates(strategy: object) -> bool:
    """Tell whether the strategy divides by an update's norm, which must not be zero."""
    return any(name.startswith("DifferentialPrivacyServerSide") for name in _class_names(strategy))


def has_fixed_shapes(strategy: object) -> bool:
    """Tell whether updates have the model's shapes. Boosted trees grow."""
    return not any(name.startswith("FedXgb") for name in _class_names(strategy))


def only_reads_updates(strategy: object) -> bool:
    """Tell whether the strategy is known never to change an update's arrays in place."""
    return is_built_in(strategy) and type(strategy).__name__ in _ONLY_READ_UPDATES


def needed_metrics(strategy: object) -> tuple[str, ...]:
    """Return the train metrics that the strategy cannot aggregate without."""
    keys = []
    if (loss_key := setting(strategy, "train_loss_key", None)) is not None:
        keys.append(loss_key)
    if "DifferentialPrivacyClientSideAdaptiveClipping" in _class_names(strategy):
        keys.append("norm_bit")
    return tuple(keys)


def _class_names(strategy: object) -> set[str]:
    return {cls.__name__ for layer in layers(strategy) for cls in type(layer).__mro__}
