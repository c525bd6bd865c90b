"""Change each coefficient of each built-in scheme by 1%, one at a time, and audit the mutant.

The coefficients are every number in a step's source, and the unwritten 1 before every term of a
sum. Each mutant is audited in four forms: as written, wrapped with a state that enters its steps,
translated to NumPy, and tied to equations of 10, 30 or 100 dimensions.

A refutation counts only if one step of the unchanged scheme, in the same form, has no defect on the
same problem. A survivor is run beside the original on shared paths: it is harmless if the two
differ by no more than the claimed orders allow. A harmless one is not audited in the other forms.
"""

import functools
import sys
import time
from dataclasses import replace

import numpy as np
from mutating import FORMS, Mutant, mutants, unchanged
from recording import Row, table, write

import kolmoverify as kv
from kolmoverify.auditing import Bench, Convergence
from kolmoverify.auditing.battery import cases_for
from kolmoverify.auditing.one_step import one_step_conditions
from kolmoverify.auditing.pilot import ladder
from kolmoverify.schemes import BUILT_IN

FALSE_ALARM, NOT_RUN = "FALSE ALARM", "not run"


def verdict(mutant: Mutant, form: str) -> str:
    result = kv.audit(FORMS[form](mutant), notes=False, stop_early=True)
    dim = mutant.dim if form == "tied" else 0
    if result.diagnosis and has_defect(mutant.original, form, dim, result.diagnosis.problem):
        return FALSE_ALARM
    return str(result.verdict)


@functools.cache
def has_defect(original: kv.Scheme, form: str, dim: int, problem: str) -> bool:
    scheme = FORMS[form](unchanged(original, dim))
    case = next(case for case in cases_for(scheme, []) if case.problem.name == problem)
    bench = Bench(case.problem, scheme)
    classes = bench.setup.sde.structure.classes
    read = one_step_conditions(bench)
    return any(conditions.defects(scheme.order(kind, classes)) for kind, conditions in read.items())


def harm(original: kv.Scheme, mutant: kv.Scheme) -> tuple[bool, str]:
    """The slope of the distance between the two on each class, against the strong claim there."""
    slopes, harmless = [], True
    for case in cases_for(original, []):
        if case.principal:
            # The original stands in as the truth at each step size, so only the change shows.
            distances, steps = [], ladder(64, 3)
            for count in steps:
                bench = Bench(replace(case.problem, exact=original), mutant)
                distances.append(
                    Convergence(bench, [count, 2 * count], 0).add(256).strong().errors.value[0]
                )
            if max(distances) > 1e-13:
                slopes.append(-np.polyfit(np.log(steps), np.log(distances), 1)[0])
                harmless &= (
                    slopes[-1] > original.order("strong", bench.setup.sde.structure.classes) - 0.25
                )
    return harmless, f"{min(slopes):.2f}" if slopes else "no change"


def study(scheme: kv.Scheme) -> tuple[Row, list[Row]]:
    """The counts of refuted mutants, and a row for each that survives in some form."""
    verdicts, survivors = [], []
    for mutant in mutants(scheme):
        verdicts.append(dict.fromkeys(FORMS, NOT_RUN) | {"torch": verdict(mutant, "torch")})
        measure_harm = functools.cache(functools.partial(harm, scheme, mutant.in_torch()))
        if verdicts[-1]["torch"] == "refuted" or not measure_harm()[0]:
            verdicts[-1] |= {form: verdict(mutant, form) for form in FORMS if form != "torch"}
        if set(verdicts[-1].values()) != {"refuted"}:
            harmless, slope = measure_harm()
            row = {"Scheme": scheme.name, "Change": mutant.change, **verdicts[-1]}
            survivors.append(
                row | {"Slope of the distance": slope, "Harmless": "yes" if harmless else "NO"}
            )
        print(
            f"{time.process_time():.0f} s",
            scheme.name,
            mutant.change,
            verdicts[-1],
            file=sys.stderr,
        )
    refuted = {form: [each[form] for each in verdicts].count("refuted") for form in FORMS}
    return {"Scheme": scheme.name, "Mutants": len(verdicts), **refuted}, survivors


def record(counts: list[Row], survivors: list[Row]) -> None:
    total = {"Scheme": "all"} | {
        key: sum(row[key] for row in counts) for key in ("Mutants", *FORMS)
    }
    body = [
        __doc__.partition("\n\n")[2].strip(),
        "## Refuted, in each form",
        table([*counts, total]),
        "## Survivors",
        table(survivors),
    ]
    command = " ".join(["python studies/audit_mutants.py", *sys.argv[1:]])
    write("audits/mutation.md", "Mutants of the built-in schemes", command, body)


if __name__ == "__main__":
    counts, survivors = [], []
    for name in sys.argv[1:] or BUILT_IN:
        count, survived = study(BUILT_IN[name])
        counts.append(count)
        survivors += survived
        record(counts, survivors)  # so that a run which is cut short leaves its results
