import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.noise import Normals
from kolmoverify.schemes import BUILT_IN

pytestmark = pytest.mark.gpu


def test_the_device_draws_the_same_normals(seed):
    request = (1, range(3, 40), range(7, 5000), 3)
    on_gpu = Normals(seed, device=torch.device("cuda")).draw(*request)
    torch.testing.assert_close(on_gpu.cpu(), Normals(seed).draw(*request), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", BUILT_IN)
def test_paths_match_the_cpu(name, seed):
    sde = problems.generic_problem(BUILT_IN[name].classes[-1], 2, 2).sde
    job = {"x0": 0.7, "T": 1.0, "steps": 32, "paths": 1000, "seed": seed, "save_at": [0.5, 1.0]}
    on_gpu = kv.simulate(sde, name, device="cuda", **job)
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), kv.simulate(sde, name, **job), rtol=0, atol=1e-5)


def test_mlmc_reaches_its_target(seed):
    gbm = problems.gbm()
    estimate = kv.mlmc(gbm.sde, gbm.payoff, x0=1, T=1, rmse=5e-3, seed=seed, device="cuda")
    assert estimate.value == pytest.approx(torch.e, abs=4 * 5e-3)


@pytest.mark.parametrize(("strong", "verdict"), [(0.5, "holds"), (1.0, "refuted")])
def test_audit(strong, verdict, seed):
    assert (
        kv.audit("euler", strong=strong, noise="scalar", seed=seed, device="cuda").verdict
        == verdict
    )


@pytest.mark.parametrize(
    "recipe", ["default", kv.Thesis((2, 8), (256, 64), (32, 32), (8,), rate=1e-2)]
)
def test_training(recipe, seed):
    problem = problems.BUILT_IN_PDES["rainbow"](5)
    solution = kv.solve(problem, steps=400, scheme="euler", recipe=recipe, seed=seed, device="cuda")
    points = problem.box.sample(512)
    error = (solution(points.cuda()).cpu() - problem.oracle(points)).square().mean().sqrt()
    assert error < min(solution.error.constant, 2 * solution.error.high)
