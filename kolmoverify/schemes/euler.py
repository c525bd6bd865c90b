"""Euler's scheme and its close relatives."""

from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import scheme
from kolmoverify.sde import SDE

EULER_STRONG = {"additive": 1.0, "general": 0.5}


@scheme(strong=EULER_STRONG, weak=1.0)
def euler(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Maruyama, "Continuous Markov processes and stochastic equations", 1955."""
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
