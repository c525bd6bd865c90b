"""Mutants of the built-in schemes, each with one coefficient changed by 1%, in four forms."""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch

import kolmoverify as kv
from kolmoverify.noise import INPUTS
from kolmoverify.problems import generic_problem
from kolmoverify.sde import containing

FACTOR = 1.01
DIMENSIONS = (10, 30, 100)
FEW_NOISES = 3  # where the diffusion is a full matrix
HELPERS = {
    "milstein-area": ["iterated_integrals"],
    "milstein-derivative-free": ["iterated_integrals"],
    "sra1": ["_drift_part"],
    "sriw1": ["_drift_part"],
}


def is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def coefficients(function: ast.FunctionDef) -> Iterator[tuple[ast.BinOp, str]]:
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Pow):
            for side in ("left", "right"):
                operand = getattr(node, side)
                written = isinstance(operand, ast.Constant)
                # A term such as 3 / 4 * move already has a written coefficient.
                scaled = isinstance(operand, ast.BinOp) and any(
                    isinstance(part, ast.Constant) for part in (operand.left, operand.right)
                )
                if written or (is_sum(node) and not is_sum(operand) and not scaled):
                    yield node, side


@dataclass(frozen=True)
class Mutant:
    """`tree` is the module that defines the `original`, with the `change` made."""

    original: kv.Scheme
    change: str
    tree: ast.Module
    dim: int

    def in_torch(self) -> kv.Scheme:
        return self._defined(self.tree, {})

    def with_state(self) -> kv.Scheme:
        """It adds h^2 times the drift's change over the last step, which costs no order."""
        scheme = self.in_torch()

        def init(sde, t, x):
            return sde.given_drift(t, x)

        def step(sde, t, x, h, noise, earlier):
            drift = sde.given_drift(t, x)
            return scheme(sde, t, x, h, noise) + (drift - earlier) * h**2, drift

        return replace(scheme, step=step, init=init)

    def in_numpy(self) -> kv.Scheme:
        tree = ToNumpy().visit(copy.deepcopy(self.tree))
        return self._defined(tree, IN_NUMPY).claiming(array="numpy")

    def tied(self) -> kv.Scheme:
        return self.in_torch().claiming(sde=tuple(equations_for(self.original, self.dim)))

    def _defined(self, tree: ast.Module, replacements: dict) -> kv.Scheme:
        namespace: dict = {}
        exec(compile(ast.fix_missing_locations(tree), "<mutant>", "exec"), namespace)
        namespace.update(replacements)
        step = self.original.step
        if "theta" in (free := inspect.getclosurevars(step).nonlocals):
            return namespace["theta_method"](free["theta"], self.original.name)
        return namespace[step.__name__]


FORMS: dict[str, Callable[[Mutant], kv.Scheme]] = {
    "torch": Mutant.in_torch,
    "with state": Mutant.with_state,
    "NumPy": Mutant.in_numpy,
    "tied": Mutant.tied,
}


def unchanged(scheme: kv.Scheme, dim: int) -> Mutant:
    return Mutant(scheme, "none", ast.parse(inspect.getsource(inspect.getmodule(scheme.step))), dim)


def mutants(scheme: kv.Scheme) -> Iterator[Mutant]:
    """They take turns with the `DIMENSIONS`."""
    tree = unchanged(scheme, 0).tree
    names = [scheme.step.__name__, *HELPERS.get(scheme.name, [])]
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name in names]
    places = [place for function in functions for place in coefficients(function)]
    for number, (node, side) in enumerate(places):
        operand = getattr(node, side)
        setattr(node, side, ast.BinOp(ast.Constant(FACTOR), ast.Mult(), operand))
        change, mutated = f"line {operand.lineno}: `{ast.unparse(node)}`", copy.deepcopy(tree)
        setattr(node, side, operand)
        yield Mutant(scheme, change, mutated, DIMENSIONS[number % len(DIMENSIONS)])


def equations_for(scheme: kv.Scheme, dim: int) -> Iterator[kv.Problem]:
    """One with as many noises as coordinates, and one of the widest class that is claimed.

    A scheme with areas gets only the second, since its step costs the square of the noises.
    """
    if scheme.models:
        sde = kv.SDE(lambda t, x: 2 * (0.09 - x), lambda t, x: 0.3 * x.relu().sqrt(), dim)
        yield kv.Problem(sde, torch.linspace(0.06, 0.12, dim), name=f"{dim} CIR processes")
        return
    has_areas = any(INPUTS[name].is_square for name in scheme.needs)
    if scheme.covers(containing("diagonal")) and not has_areas:
        yield generic_problem("diagonal", dim, dim)
    widest = next((name for name in ("general", "commutative") if name in scheme.classes), None)
    yield generic_problem(widest or "additive", dim, FEW_NOISES)


class ToNumpy(ast.NodeTransformer):
    """Turns `a.sqrt()` into `sqrt(a)` for the methods that arrays lack, and drops `device=`."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "device"]
        if isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            function = ast.Name(node.func.attr, ast.Load())
            return ast.Call(function, [node.func.value, *node.args], node.keywords)
        return node


def solve_implicit(move, known, start):
    """Newton's method, with the Jacobian from differences."""
    y, identity = start, np.eye(start.shape[1])
    for _ in range(20):
        moved, nudge = move(y), 1e-7 * (1 + np.abs(y).max())
        slope = np.stack([move(y + nudge * axis) - moved for axis in identity], axis=2) / nudge
        correction = np.linalg.solve(identity - slope, (known + moved - y)[..., None])[..., 0]
        y = y + correction
        if not (np.abs(correction) > 1e-11 * np.abs(y).max()).any():
            break
    return y


METHODS = {
    "sqrt": np.sqrt,
    "relu": lambda a: np.maximum(a, 0),
    "unbind": lambda a, dim: np.moveaxis(a, dim, 0),
    "norm": lambda a, dim, keepdim: np.linalg.norm(a, axis=dim, keepdims=keepdim),
}
IN_NUMPY = METHODS | {
    "solve_implicit": solve_implicit,
    "torch": SimpleNamespace(
        eye=np.eye, ones_like=np.ones_like, cat=lambda parts, dim: np.concatenate(parts, dim)
    ),
}
