"""Mean, variance and kurtosis of a stream, without cancellation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# If the mean of the first entries is below this many of their deviations, sums of powers about zero
# lose a few digits at most.
HEAD, SMALL_MEAN = 256, 10.0


@dataclass(frozen=True)
class Moments:
    """m2, m3 and m4 are sums of powers of the deviations from the mean. `+` merges two samples.

    They are numbers, or from `along` tensors with an entry for each of several samples.
    Reference: Pébay, Sandia report SAND2008-6212.
    """

    count: int = 0
    mean: Any = 0.0
    m2: Any = 0.0
    m3: Any = 0.0
    m4: Any = 0.0

    @classmethod
    def of(cls, sample: Tensor) -> "Moments":
        sample = sample.double()
        # Centring takes two more passes over memory, and is needless if the mean is small.
        head = sample[:HEAD]
        if len(sample) > HEAD**2 and abs(float(head.mean())) < SMALL_MEAN * float(
            (head - head[0]).abs().mean()
        ):
            n, mean, (s2, s3, s4) = len(sample), float(sample.mean()), _power_sums(sample)
            m2 = s2 - n * mean * mean
            m3 = s3 - mean * (3 * m2 + n * mean * mean)
            return cls(n, mean, m2, m3, s4 - mean * (4 * m3 + mean * (6 * m2 + n * mean * mean)))
        # Centring on an entry first makes the variance of a constant sample exactly zero.
        deviation = sample - sample[0]
        shift = deviation.mean()
        return cls(len(sample), float(sample[0] + shift), *_power_sums(deviation.sub_(shift)))

    @classmethod
    def from_sums(cls, count: int, centre: float, sums: Sequence[float]) -> "Moments":
        """From the sums of the first four powers of the sample less a centre near its mean."""
        s1, s2, s3, s4 = sums
        d = s1 / count
        m2, m3 = s2 - d * s1, s3 - d * (3 * s2 - 2 * d * s1)
        m4 = s4 - d * (4 * s3 - d * (6 * s2 - 3 * d * s1))
        return cls(count, centre + d, m2, m3, m4)

    @classmethod
    def along(cls, samples: Tensor) -> "Moments":
        """Of each row. Nothing is read from the device."""
        samples = samples.double()
        deviation = samples - samples[..., :1]
        shift = deviation.mean(-1)
        square = deviation.sub_(shift[..., None]) * deviation
        sums = (square.sum(-1), (square * deviation).sum(-1), (square * square).sum(-1))
        return cls(samples.shape[-1], samples[..., 0] + shift, *sums)

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        mean = self.mean + (other.mean - self.mean) * other.count / count
        sums = zip(self._about(mean), other._about(mean), strict=True)
        return Moments(count, mean, *(left + right for left, right in sums))

    def _about(self, centre: Any) -> tuple[Any, Any, Any]:
        d, n = self.mean - centre, self.count
        return (
            self.m2 + n * d * d,
            self.m3 + d * (3 * self.m2 + n * d * d),
            self.m4 + d * (4 * self.m3 + d * (6 * self.m2 + n * d * d)),
        )

    @property
    def variance(self) -> Any:
        return self.m2 / (self.count - 1) if self.count > 1 else math.nan

    @property
    def standard_error(self) -> Any:
        return (self.variance / self.count) ** 0.5

    @property
    def kurtosis(self) -> float:
        """Of a single sample: 3 for a normal law, and NaN for a constant."""
        return self.count * self.m4 / self.m2 / self.m2 if self.m2 > 0 else math.nan


def _power_sums(values: Tensor) -> list[float]:
    """Of the squares, the cubes and the fourth powers."""
    squares = values * values
    return torch.stack([squares.sum(), squares @ values, squares @ squares]).tolist()
