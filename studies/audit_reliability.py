"""Audit right schemes on drawn batteries and on generated equations, and overstate their orders.

Each result is added to a log as it comes, so a stopped run goes on where it was:

    python studies/audit_reliability.py [LOG]
"""

import json
import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from recording import Row, table, write

import kolmoverify as kv
from kolmoverify.problems import Units, drawing, generic_problem
from kolmoverify.schemes import BUILT_IN
from kolmoverify.sde import NOISE_CLASSES, containing
from kolmoverify.testing import generated_problem

ROUNDS = 6
KINDS = {
    "battery": "The battery, drawn from a new seed",
    "seasonal": "Seasonal terms of 2 to 64 cycles in the drift, or in the noise too",
    "scaled": "States of 1e-6 to 1e6, horizons of 1e-3 to 1e3, starts up to 1,000 horizons from 0",
    "sparse": "Most coefficients zero, so that noise vanishes, terms cancel and coordinates rest",
    "large": "10 to 100 dimensions",
}
ONE_ROUND = Counter(battery=2, seasonal=3, scaled=4, sparse=5, large=1)
# These build an m x m or d x d matrix in every step.
COSTLY_IN_NOISES = (
    "milstein-area",
    "milstein-derivative-free",
    "platen",
    "theta",
    "implicit-euler",
)


def log_uniform(random: np.random.RandomState, least: float, most: float) -> float:
    return math.exp(random.uniform(math.log(least), math.log(most)))


def with_seasons(problem: kv.Problem, random: np.random.RandomState) -> kv.Problem:
    speed, phase = 2 * math.pi * log_uniform(random, 2, 64), random.uniform(0, 2 * math.pi)
    push, swing, sde = random.uniform(0.3, 3), random.choice([0.0, 0.3]), problem.sde
    seasonal = kv.SDE(
        lambda t, x: sde.given_drift(t, x) + push * torch.sin(speed * t + phase),
        lambda t, x: sde.given_diffusion(t, x) * (1 + swing * torch.cos(speed * t)),
        sde.dim,
    )
    return replace(problem, sde=seasonal, formula="")


def equation(kind: str, scheme: kv.Scheme, random: np.random.RandomState) -> kv.Problem:
    """As a user would pass it: nothing says that it is regular."""
    classes = [name for name in NOISE_CLASSES if scheme.covers(containing(name))]
    if kind == "large" and scheme.name in COSTLY_IN_NOISES:
        classes.remove("diagonal")
    noise = str(random.choice(classes))
    d = int(random.choice([10, 20, 40, 100]) if kind == "large" else random.randint(1, 4))
    m = {"scalar": 1, "diagonal": d}.get(noise, random.randint(1, 3))
    if kind == "sparse":
        quarters = random.randint(-4, 5, 60) * (random.random(60) < random.uniform(0.15, 0.6))
        return replace(generated_problem(noise, d, m, quarters.tolist()), regular=None)
    units = Units()
    if kind == "scaled":
        duration = log_uniform(random, 1e-3, 1e3)
        t0 = duration * log_uniform(random, 0.1, 1e3) * random.choice([-1, 0, 1])
        units = Units(t0, duration, log_uniform(random, 1e-6, 1e6))
    problem = generic_problem(noise, d, m, drawing(random), units=units)
    return with_seasons(problem, random) if kind == "seasonal" else problem


def jobs() -> Iterator[tuple[str, str, dict]]:
    """(kind, scheme, the audit's options), in rounds, so that any first part is a fair sample."""
    seed = 0
    for _ in range(ROUNDS):
        for kind in ONE_ROUND.elements():
            for name, scheme in BUILT_IN.items():
                seed += 1
                if kind == "battery":
                    yield kind, name, {"seed": seed}
                elif not scheme.models:
                    problem = equation(kind, scheme, np.random.RandomState(seed))
                    yield kind, name, {"seed": seed, "sde": problem, "battery": False}
    for name, scheme in BUILT_IN.items():
        for claim in overstated(scheme):
            yield "overstated", name, {"stop_early": True} | claim


def overstated(scheme: kv.Scheme) -> Iterator[dict]:
    """Each claim raised by 1/2, one at a time."""
    for kind in ("strong", "weak"):
        claim = getattr(scheme, kind)
        if isinstance(claim, dict):
            yield from ({kind: claim | {name: order + 0.5}} for name, order in claim.items())
        else:
            yield {kind: claim + 0.5}


def run(log: Path) -> list[dict]:
    results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for number, (kind, name, options) in enumerate(jobs()):
        if number >= len(results):
            started = time.process_time()
            audit = kv.audit(name, notes=False, **options)
            result = {"kind": kind, "scheme": name, "seed": audit.seed, "verdict": audit.verdict}
            results.append(result | {"reason": audit.reason, "cpu": time.process_time() - started})
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    return results


def counted(title: str, label: str, results: list[dict]) -> Row:
    counts = Counter(result["verdict"] for result in results)
    return {title: label, "Audits": len(results)} | {each: counts[each] for each in kv.Verdict}


def report(results: list[dict]) -> None:
    right = [result for result in results if result["kind"] in KINDS]
    wrong = [result for result in results if result["kind"] not in KINDS]
    by_kind = [
        counted("Equations", text, [result for result in right if result["kind"] == kind])
        for kind, text in KINDS.items()
    ]
    by_scheme = [
        counted("Scheme", name, [result for result in right if result["scheme"] == name])
        for name in BUILT_IN
    ]
    body = [
        "The built-in schemes, with their own claims and the default budget:",
        table([*by_kind, counted("Equations", "All", right)]),
        table(by_scheme),
        "With one claim raised by 1/2:",
        table([counted("Equations", "The battery", wrong)]),
    ]
    surprises = [r for r in right if r["verdict"] != "holds"]
    surprises += [r for r in wrong if r["verdict"] != "refuted"]
    if surprises:
        lines = [
            f"- {r['scheme']}, {r['kind']}, seed {r['seed']}. {r['reason']}" for r in surprises
        ]
        body += ["The audits that did not reach the expected verdict:", "\n".join(lines)]
    title = "Verdicts on right and overstated schemes"
    write("audits/reliability.md", title, "python studies/audit_reliability.py", body)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report(run(Path(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/log")))
