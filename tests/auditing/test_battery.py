import math

import pytest
import torch

from kolmoverify.auditing.battery import VARIETIES, cases_for, drawn_problem
from kolmoverify.schemes import BUILT_IN
from kolmoverify.sde import NOISE_CLASSES


def battery(seed, name="euler"):
    return [case.problem for case in cases_for(BUILT_IN[name], [], seed=seed)]


def test_every_formula_is_the_equation_that_runs(seed):
    for problem in battery(seed, "heun") + battery(seed, "sriw1"):
        x = 1.3 * torch.as_tensor(problem.x0, dtype=torch.float64).view(1, -1)
        t = torch.tensor(problem.T, dtype=torch.float64)
        names = {f"x{i + 1}": value for i, value in enumerate(x[0].tolist())}
        names |= {"t": problem.T, "sin": math.sin, "cos": math.cos}
        exec(problem.formula, names)
        a, b = problem.sde.given_drift(t, x)[0], problem.sde.given_diffusion(t, x)[0]
        b = b if b.ndim == 2 else b.diag()
        d, m = b.shape
        written = [names.get(f"a{i + 1}", 0) for i in range(d)]
        written += [names.get(f"b{i + 1}_{j + 1}", 0) for i in range(d) for j in range(m)]
        assert written == pytest.approx([*a.tolist(), *b.flatten().tolist()]), problem.name


@pytest.mark.parametrize("noise", NOISE_CLASSES)
def test_drawn_problems_are_in_their_class_and_no_narrower(noise, seed):
    for variety in VARIETIES:
        problem = drawn_problem(noise, variety, seed)
        structure = problem.setup().sde.structure
        assert structure.narrowest == noise, problem.name
        assert not structure.dates and structure.least_steps <= 16


def test_the_seed_draws_the_battery(seed):
    def formulas(seed):
        return [problem.formula for problem in battery(seed) if "generic" in problem.name]

    assert formulas(seed) == formulas(seed)
    assert not set(formulas(seed)) & set(formulas(seed + 2**32))
