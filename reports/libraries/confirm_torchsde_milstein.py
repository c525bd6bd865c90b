"""torchsde's Milstein scheme on scalar noise, with torchsde alone.

dX = JX o dW turns X by the angle W, where J is a quarter turn. The error falls with order 1/2.
"""

import torch
import torchsde


class Rotation:
    noise_type, sde_type = "scalar", "ito"

    def f(self, t, x):
        return -x / 2

    def g(self, t, x):
        return torch.stack([-x[:, 1], x[:, 0]], dim=1)[:, :, None]


x0 = torch.tensor([[1.0, 0.0]], dtype=torch.float64).repeat(2000, 1)
motion = torchsde.BrownianInterval(0.0, 1.0, (len(x0), 1), torch.float64, entropy=0)
exact = torch.cat([motion(0.0, 1.0).cos(), motion(0.0, 1.0).sin()], dim=1)
errors = []
for steps in (64, 1024):
    x = torchsde.sdeint(Rotation(), x0, [0.0, 1.0], motion, "milstein", dt=1 / steps)[-1]
    errors.append((x - exact).square().sum(1).mean().sqrt())
slope = (errors[0] / errors[1]).log2().item() / 4
print(f"errors {errors[0]:.3g} and {errors[1]:.3g}: order {slope:.2f}, claimed 1")
assert slope < 0.75
