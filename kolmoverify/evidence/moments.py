"""Mean, variance and kurtosis of a stream, without cancellation."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """m2, m3 and m4 are sums of powers of the deviations from the mean. `+` merges two samples.

    Reference: Pébay, Sandia report SAND2008-6212.
    """

    count: int = 0
    mean: float = 0.0
    m2: float = 0.0
    m3: float = 0.0
    m4: float = 0.0

    @classmethod
    def of(cls, sample: Tensor) -> "Moments":
        sample = sample.double()
        # Centring on an entry first makes the variance of a constant sample exactly zero.
        deviation = sample - sample[0]
        shift = deviation.mean()
        square = deviation.sub_(shift) * deviation
        sums = (sample[0] + shift, square.sum(), square @ deviation, square @ square)
        return cls(len(sample), *map(float, sums))

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        mean = self.mean + (other.mean - self.mean) * other.count / count
        sums = zip(self._about(mean), other._about(mean), strict=True)
        return Moments(count, mean, *(left + right for left, right in sums))

    def _about(self, centre: float) -> tuple[float, float, float]:
        d, n = self.mean - centre, self.count
        return (
            self.m2 + n * d * d,
            self.m3 + d * (3 * self.m2 + n * d * d),
            self.m4 + d * (4 * self.m3 + d * (6 * self.m2 + n * d * d)),
        )

    @property
    def variance(self) -> float:
        return self.m2 / (self.count - 1) if self.count > 1 else math.nan

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / self.count)

    @property
    def kurtosis(self) -> float:
        """3 for a normal law. NaN for a constant sample."""
        return self.count * self.m4 / self.m2 / self.m2 if self.m2 > 0 else math.nan
