"""All claims, and `verify`."""

import difflib
from collections.abc import Iterable

from kolmoverify.errors import InputError
from kolmoverify.evidence import Report
from kolmoverify.studies import (
    dimension,
    experiments,
    learning_theory,
    multilevel_learning,
    networks,
    optimisation,
    rates,
    sdes,
)
from kolmoverify.studies.study import Claim, run_claims

_MODULES = (
    learning_theory,
    sdes,
    rates,
    multilevel_learning,
    networks,
    optimisation,
    dimension,
    experiments,
)
STUDIES = {module.STUDY.name: module.STUDY for module in _MODULES}
CLAIMS = {claim.name: claim for study in STUDIES.values() for claim in study.claims}


def verify(names: Iterable[str] = (), *, seed: int = 0) -> Report:
    """Check the named claims or studies, or all of them."""
    chosen: dict[str, Claim] = {}
    for name in [names] if isinstance(names, str) else names:
        key = name.lower().replace("-", "_")
        found = STUDIES[key].claims if key in STUDIES else [CLAIMS.get(key.replace("_", "-"))]
        if found[0] is None:
            close = difflib.get_close_matches(name, [*CLAIMS, *STUDIES], cutoff=0.4)
            raise InputError(
                f"no claim is named {name!r}: try {', '.join(close or STUDIES)}, or list them "
                "with --list."
            )
        chosen |= {claim.name: claim for claim in found if claim}
    title = "Claims of Berner's thesis and of the slides by Berner, Grohs and Jentzen"
    return run_claims(title, list((chosen or CLAIMS).values()), seed)
