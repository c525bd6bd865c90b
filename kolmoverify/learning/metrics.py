"""The errors that the literature reports, against a known u."""

from torch import Tensor


def metrics(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """`relative_l1` divides the means, as the thesis does. `mean_relative` is the mean of the
    ratios, as in Beck et al. `mean_shifted` divides by 1 + |u|."""
    error = (predicted - true).abs()
    relative = error / true.abs().clamp(min=1e-8)
    values = {
        "mse": error.square().mean(),
        "msre": relative.square().mean(),
        "relative_l1": error.mean() / true.abs().mean(),
        "mean_relative": relative.mean(),
        "max_relative": relative.max(),
        "mean_shifted": (error / (1 + true.abs())).mean(),
    }
    return {name: float(value) for name, value in values.items()}
