"""The variance of torchsde's "foster" Lévy area over a step of size 1, with torchsde alone."""

import torch
import torchsde

options = {"entropy": 0, "levy_area_approximation": "foster"}
motion = torchsde.BrownianInterval(0.0, 1.0, (10**6, 2), torch.float64, **options)
squares = motion(0.0, 1.0, return_A=True)[1][:, 0, 1] ** 2
error = squares.std() / len(squares) ** 0.5
print(f"variance {squares.mean():.4f} +- {error:.4f}, and the true area has 0.25")
assert abs(squares.mean() - 0.25) > 10 * error
