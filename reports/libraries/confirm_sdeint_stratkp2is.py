"""sdeint's stratKP2iS, with sdeint alone.

dX = X dt + X / 2 o dW has the solution exp(t + W / 2). The drift in the scheme's support point
leaves a mean error of size h^(3/2) in each step, so the order tends to 1/2.
"""

import numpy as np
import sdeint

generator, errors = np.random.default_rng(0), []
for steps in (128, 2048):
    gaps = []
    for _ in range(40):
        dW = sdeint.deltaW(steps, 1, 1 / steps, generator)
        times, J = np.linspace(0, 1, steps + 1), dW[:, :, None] ** 2 / 2
        x = sdeint.stratKP2iS(lambda x, t: x, lambda x, t: x[:, None] / 2, [1.0], times, dW=dW, J=J)
        gaps.append(x[-1, 0] / np.exp(1 + dW.sum() / 2) - 1)
    errors.append(np.sqrt(np.mean(np.square(gaps))))
slope = np.log2(errors[0] / errors[1]) / 4
print(f"relative errors {errors[0]:.3g} and {errors[1]:.3g}: order {slope:.2f}, claimed 1")
assert slope < 0.75
