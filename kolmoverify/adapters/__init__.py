"""Other libraries' solvers and samplers, run on our noise and equations for an audit.

Each runs the library's own code, and claims the order that the library states.
"""

import importlib.util
from typing import Any

from kolmoverify import arguments
from kolmoverify.errors import InputError

LIBRARIES = ("torchsde", "diffrax", "sdeint")


def catalogue(library: str) -> dict[str, Any]:
    """For each name that the library's adapter offers, a function that builds it."""
    arguments.choice("library", library, LIBRARIES)
    if importlib.util.find_spec(library) is None:
        raise InputError(f"{library} is not installed: run `pip install {library}`.")
    return importlib.import_module(f"{__name__}.for_{library}").CATALOGUE


def adapter(library: str, name: str) -> Any:
    """A `Scheme` for `kv.audit`, or a `Sampler` for `kv.audit_sampler`."""
    offered = catalogue(library)
    spelled = next((key for key in offered if key.lower() == name.lower()), name)
    return offered[arguments.choice(library, spelled, offered)](f"{library}:{spelled}")
