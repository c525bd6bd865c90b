"""The problems that a scheme is audited on: the classics, some drawn from the seed, and yours."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kolmoverify import arguments, problems
from kolmoverify.errors import InputError
from kolmoverify.problems import Problem, Units, drawing, generic_problem
from kolmoverify.schemes import Scheme
from kolmoverify.sde import NOISE_CLASSES, SDE, containing

MAX_DIM = 1000
STRONG, WEAK = ORDERS = ("strong", "weak")

# With 2 speed mean = 4 volatility^2, the process stays away from zero.
FAMILIES = {"cir": lambda: problems.cir(2.0, 0.09, 0.3, 0.06), "heston": problems.heston}


class Case(NamedTuple):
    """`group` is the line of the report that the problem counts towards.

    A claim holds only with positive evidence on the group's `principal` problem. The others look
    for faults, and can only object. Whole paths run on every case that `wants_paths`, and on the
    others only where one step cannot decide.
    """

    problem: Problem
    group: str
    principal: bool = False
    wants_paths: bool = False
    is_own: bool = False
    follows_up: bool = False
    """It is read only once a claim is refuted, to simplify the diagnosis or to see how far the
    fault reaches."""
    first_orders: tuple[str, ...] = ORDERS
    """Those that are examined on it, beside the limit, before any is refuted."""


class Span(NamedTuple):
    """A range of numbers of one sign, from which one is drawn evenly on a logarithmic scale."""

    least: float
    most: float

    def draw(self, random: np.random.RandomState) -> float:
        number = self.least * (self.most / self.least) ** random.uniform()
        return float(f"{number:.2g}")


class Variety(NamedTuple):
    """A kind of drawn problem. `shapes` gives the choices of (d, m) for each noise class."""

    label: str
    shapes: Mapping[str, list[tuple[int, int]]]
    t0: Span
    duration: Span
    size: Span
    correlated: bool = False
    entrywise: bool = False


def _for_each_class(
    several_noises: list[tuple[int, int]], scalar: list[int], diagonal: list[int]
) -> dict[str, list[tuple[int, int]]]:
    """The classes with a single noise, or one per coordinate, have only d to choose."""
    return dict.fromkeys(NOISE_CLASSES, several_noises) | {
        "scalar": [(d, 1) for d in scalar],
        "diagonal": [(d, d) for d in diagonal],
    }


PLAIN = Variety(
    "plain",
    _for_each_class([(3, 2)], scalar=[2], diagonal=[2]),
    t0=Span(0.2, 0.9),
    duration=Span(0.9, 1.3),
    size=Span(0.7, 1.0),
)
WIDE = Variety(
    "wide and late",
    _for_each_class([(6, 6)], scalar=[6, 7], diagonal=[6, 7]),
    t0=Span(20, 200),
    duration=Span(2, 6),
    size=Span(30, 100),
    correlated=True,
)
LARGE = Variety(
    "large and fast",
    _for_each_class([(2, 2), (3, 3)], scalar=[1], diagonal=[3, 4, 5]),
    t0=Span(0.01, 0.1),
    duration=Span(0.02, 0.1),
    size=Span(2e3, 4e3),
    correlated=True,
    entrywise=True,
)
SMALL = Variety(
    "small and slow",
    _for_each_class([(2, 3), (3, 4)], scalar=[3, 4, 5], diagonal=[3, 4]),
    t0=Span(-30, -100),
    duration=Span(10, 25),
    size=Span(3e-3, 1e-2),
    correlated=True,
)
VARIETIES = (PLAIN, WIDE, LARGE, SMALL)


def as_problem(given: Any) -> Problem:
    if isinstance(given, str):
        return FAMILIES[arguments.choice("sde", given, FAMILIES)]()
    if isinstance(given, SDE):
        return Problem(given)
    if not isinstance(given, Problem):
        raise InputError(f"sde={given!r}: pass a kv.SDE or a kv.Problem.")
    return given


def cases_for(
    scheme: Scheme, own: list[Problem], *, seed: int = 0, battery: bool = True
) -> list[Case]:
    """The simplest first. A scheme that is tied to models is audited on those alone."""
    cases = []
    if battery and not scheme.models:
        cases += [*_classic_cases(scheme), *_drawn_cases(scheme, seed)]
    cases += _own_cases([*map(as_problem, scheme.models), *own])
    if not cases:
        raise InputError("battery=False leaves nothing to audit on: pass sde= as well.")
    return cases


def drawn_problem(noise: str, variety: Variety, seed: int) -> Problem:
    """The same for every scheme, so that two audits with one seed can be compared."""
    key = [*divmod(seed, 2**32), NOISE_CLASSES.index(noise), VARIETIES.index(variety)]
    random, shapes = np.random.RandomState(key), variety.shapes[noise]
    d, m = shapes[random.randint(len(shapes))]
    units = Units(*(span.draw(random) for span in (variety.t0, variety.duration, variety.size)))
    problem = generic_problem(
        noise,
        d,
        m,
        drawing(random),
        entrywise=variety.entrywise or (noise == "diagonal" and variety is PLAIN),
        correlated=variety.correlated and noise not in ("scalar", "diagonal"),
        units=units,
    )
    name = problem.name if variety is PLAIN else f"{problem.name}, {variety.label}"
    return replace(problem, name=name, regular=True)


def _classic_cases(scheme: Scheme) -> Iterator[Case]:
    """On these a diagnosis is easiest to read. Each is listed with the classes it stands for.

    Two are always read: the first that has an error to plot, and one with no drift at all.
    """
    additive, one = ("additive",), ("scalar", "diagonal")
    gbm, mean_reverting = problems.gbm(), problems.ornstein_uhlenbeck()
    plotted = gbm if any(scheme.covers(containing(name)) for name in one) else mean_reverting
    driftless = problems.two_brownian_motions()
    for problem, classes in (
        (gbm, one),
        (problems.forced_brownian_motion(), additive + one),
        (mean_reverting, additive + one),
        (driftless, additive),
        (problems.rotation(), ("scalar",)),
        (problems.gbm_two_noises(), ("commutative",)),
        (problems.clark_cameron(), ("general",)),
    ):
        if noise := next((name for name in classes if scheme.covers(containing(name))), None):
            yield Case(
                replace(problem, regular=True),
                f"{noise} noise",
                wants_paths=problem is plotted,
                follows_up=problem not in (plotted, driftless),
            )


def _drawn_cases(scheme: Scheme, seed: int) -> Iterator[Case]:
    """Every class gets a plain problem. The other varieties first test only those claims that do
    not follow from a wider class's. Whole paths run on the widest classes."""
    covered = [name for name in NOISE_CLASSES if scheme.covers(containing(name))]
    for variety, noise in itertools.product(VARIETIES, covered):
        wider = [name for name in covered if name in containing(noise) - {noise}]
        new_claims = tuple(
            kind
            for kind in ORDERS
            if scheme.order(kind, containing(noise))
            not in [scheme.order(kind, containing(name)) for name in wider]
        )
        problem, group = drawn_problem(noise, variety, seed), f"{noise} noise"
        if variety is PLAIN:
            yield Case(problem, group, principal=True, wants_paths=not wider)
        else:
            yield Case(problem, group, follows_up=not new_claims, first_orders=new_claims)


def _own_cases(own: list[Problem]) -> Iterator[Case]:
    for number, problem in enumerate(own):
        arguments.count(f"the dim of {problem.name}", problem.sde.dim, most=MAX_DIM)
        repeated = [other.name for other in own].count(problem.name) > 1
        name = f"{problem.name} {number + 1}" if repeated else problem.name
        yield Case(replace(problem, name=name), name, principal=True, wants_paths=True, is_own=True)
