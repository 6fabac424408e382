"""Taking a lost rank back. docs/protocol.md gives the rules, which protocol/generations.pml checks."""

from fng._joining._generations import Generations, Steward
from fng._joining._lobby import Arrival, Newcomer, arrive
from fng._joining._succession import Generation

__all__ = ["Arrival", "Generation", "Generations", "Newcomer", "Steward", "arrive"]
