"""Test a supplier in memory, with a virtual clock."""

from importlib import import_module
from typing import TYPE_CHECKING

from purvey.orders.commands import Refused
from purvey.supplier.errors import Invalid

__all__ = ["Invalid", "Market", "MarketOrder", "Refused"]

if TYPE_CHECKING:
    from purvey.testing.market import Market, MarketOrder
else:

    def __getattr__(name):
        """`Market` loads the whole engine, which the commands that use only the fakes do not need."""
        if name not in __all__:
            raise AttributeError(f"purvey.testing has no {name!r}. Available names: {', '.join(__all__)}")
        return getattr(import_module("purvey.testing.market"), name)
