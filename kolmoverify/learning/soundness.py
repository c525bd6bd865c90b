"""Refuse the mistakes in a problem that would give a wrong u with a small error."""

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.sizing import Means
from kolmoverify.multilevel import Grids, Level
from kolmoverify.schemes import Scheme, resolve
from kolmoverify.simulation import Grid

FLOAT32_ROUNDINGS = 1e-5  # of the largest payoff: a product may round by the number of rows
WITNESS_STEPS, MOST_WITNESS_STEPS = 16, 256
SAMPLES, LEAST_SAMPLES, SHARE = 16, 4, 0.02  # for each point, within this share of a time budget
# Squared means over their noise. On 64 points chance gives 1, with a deviation of 0.2.
PLAINLY = 3.0
AGREEING = 0.25  # the witnesses' squared distance from each other, over that from the sampler


def require_a_sound_payoff(labels: Labels) -> None:
    """It must be finite on the box, and treat each path on its own."""
    payoff, starts = labels.family.payoff, labels.examples
    if not payoff(starts).isfinite().all():
        raise InputError("payoff is not finite on the box: guard it, or shrink the box.")
    ends = labels.ends(starts, labels.level(1).fine)
    together = payoff(ends)
    apart = torch.cat([payoff(rows) for rows in ends.tensor_split([len(ends) // 4])])
    allowed = FLOAT32_ROUNDINGS * together.nan_to_num(0.0, 0.0, 0.0).abs().max()

    def differs(values: Tensor) -> bool:
        return bool(((values - together).abs() > allowed).any())

    # A payoff that draws random numbers of its own differs from call to call, and may.
    if differs(apart) and not differs(payoff(ends)):
        raise InputError(
            "payoff mixes paths: its value for one row of x depends on the other rows. Give each "
            "sum, mean or norm its axis, as in x.mean(1)."
        )


def require_each_paths_time(labels: Labels) -> None:
    """With a range for T, that time is part of the coefficients, so a scheme must use them."""
    if labels.family.has_time:
        at_zero = torch.nn.functional.pad(labels.examples[:, 1:], (1, 0))
        if not torch.allclose(labels.ends(at_zero, labels.level(1).fine), at_zero, atol=0):
            raise InputError(
                f"scheme={labels.scheme.name!r} moves a path whose T is 0. With a range for T, "
                "each path's time is part of its coefficients, so write the step with sde.drift "
                "and sde.diffuse, or leave the scheme out."
            )


def require_an_exact_sampler(labels: Labels, means: Means) -> None:
    """Two witnesses take many steps along the same paths: the sampler itself, and Euler's scheme.

    Neither is enough. A sampler may hold only from t = 0, and Euler may converge very slowly. So it
    is refused only if they agree with each other, and plainly not with its single step.
    """
    timing, end = labels.family.timing(labels.members), labels.family.end
    steps = min(MOST_WITNESS_STEPS, max(WITNESS_STEPS, timing.least_steps))
    level = Level(Grids(0.0, end, timing.dates, steps).first, Grid.uniform(0.0, end, 1))
    each = 2 * len(labels.examples) * labels.work(level)
    if (samples := means.affordable(SHARE, each, 0, SAMPLES)) < LEAST_SAMPLES:
        return
    starts = labels.examples.repeat_interleave(samples, 0)

    def payoffs(scheme: Scheme) -> tuple[Tensor, Tensor]:
        """On many steps and on one, each (points, samples)."""
        sampler = labels.sampler(False, scheme)
        blocks = sampler.blocks(level, range(len(starts)), Stream.PILOT, starts)
        many, one = zip(*((block.fine, block.coarse) for block in blocks), strict=True)
        return torch.cat(many).view(-1, samples), torch.cat(one).view(-1, samples)

    many, one = payoffs(labels.scheme)
    noise = ((many - one).var(1) / samples).mean() + (FLOAT32_ROUNDINGS * one).square().mean()
    gap = (many - one).mean(1).square().mean()
    if not gap > PLAINLY * noise:
        return
    euler = payoffs(resolve("euler"))[0]
    if (many - euler).mean(1).square().mean() < AGREEING * gap:
        size = float(gap.sqrt()) * labels.sampling.unit
        raise InputError(
            f"exact={labels.scheme.name!r} is not exact for this equation: u moves by about "
            f"{size:.2g} when it takes {len(level.fine)} steps in place of one, and Euler's scheme "
            "agrees with those. Leave exact= out."
        )
