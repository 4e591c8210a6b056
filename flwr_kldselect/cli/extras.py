"""Telling the user which extra a command needs."""

from importlib.util import find_spec


def require(purpose: str, *modules: str, extra: str = "sim") -> None:
    """Refuse to go on if one of the modules is not installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ValueError(
            f"{purpose} needs {', '.join(missing)}. Install the extra {extra!r}: in a clone "
            f"of flwr-kldselect, pip install '.[{extra}]'"
        )
