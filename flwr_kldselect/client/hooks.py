"""Additions to a ClientApp that Flower has no public way to make.

The two private attributes used here are the same in every supported release.
"""

import functools
import inspect
from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

Handler = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, Handler], Message]

# These clip or noise model updates, and refuse any message without one.
_UPDATE_MOD_MODULES = ("flwr.clientapp.mod.centraldp_mods", "flwr.clientapp.mod.localdp_mod")


def add_query(app: ClientApp, action: str, handler: Handler) -> None:
    """Register a query handler, behind all the app's mods that can take a query."""
    mods = app._mods
    app._mods = [mod for mod in mods if not _needs_an_update(mod)]
    try:
        app.query(action)(handler)
    finally:
        app._mods = mods


def add_mod(app: ClientApp, mod: Mod) -> None:
    """Put a mod around the app's handlers, those registered so far and those to come."""
    for name, handler in app._registered_funcs.items():
        app._registered_funcs[name] = functools.partial(_call_through, mod, handler)
    app._mods = [*app._mods, mod]


def _needs_an_update(mod: object) -> bool:
    """Tell whether a mod is one of Flower's privacy mods, or is made from one."""
    if isinstance(mod, functools.partial):
        return any(map(_needs_an_update, (mod.func, *mod.args, *mod.keywords.values())))
    if inspect.ismethod(mod):
        return _needs_an_update(mod.__self__)
    return any(
        getattr(code, "__module__", "") in _UPDATE_MOD_MODULES for code in (mod, *type(mod).__mro__)
    )


def _call_through(mod: Mod, handler: Handler, message: Message, context: Context) -> Message:
    return mod(message, context, handler)
