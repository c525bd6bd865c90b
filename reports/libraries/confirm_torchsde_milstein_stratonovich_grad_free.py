"""torchsde's derivative-free Stratonovich Milstein scheme, with torchsde alone.

dX = sqrt(1 + X^2) o dW has the solution sinh(W). The one-sided difference leaves a mean error of
size h^(3/2) in each step, so the order tends to 1/2.
"""

import torch
import torchsde


class HyperbolicSine:
    noise_type, sde_type = "diagonal", "stratonovich"

    def f(self, t, x):
        return 0 * x

    def g(self, t, x):
        return (1 + x * x).sqrt()


x0 = torch.zeros(1000, 1, dtype=torch.float64)
motion = torchsde.BrownianInterval(0.0, 1.0, x0.shape, torch.float64, entropy=0)
errors = []
for steps in (256, 4096):
    options = {"dt": 1 / steps, "options": {"grad_free": True}}
    x = torchsde.sdeint(HyperbolicSine(), x0, [0.0, 1.0], motion, "milstein", **options)[-1]
    errors.append((x - motion(0.0, 1.0).sinh()).square().mean().sqrt())
slope = (errors[0] / errors[1]).log2().item() / 4
print(f"errors {errors[0]:.3g} and {errors[1]:.3g}: order {slope:.2f}, claimed 1")
assert slope < 0.75
