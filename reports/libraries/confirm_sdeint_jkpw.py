"""The variance of the Lévy area from sdeint's Jkpw over a step of size 1, with sdeint alone.

It is documented as an approximation: by default five terms of a series, and nothing for the rest.
"""

import numpy as np
import sdeint

generator = np.random.default_rng(0)
dW = sdeint.deltaW(10**6, 2, 1.0, generator)
integrals = sdeint.Jkpw(dW, 1.0, generator=generator)[1]
squares = ((integrals[:, 0, 1] - integrals[:, 1, 0]) / 2) ** 2
error = squares.std() / len(squares) ** 0.5
print(f"variance {squares.mean():.4f} +- {error:.4f}, and the true area has 0.25")
assert abs(squares.mean() - 0.25) > 10 * error
