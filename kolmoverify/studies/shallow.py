"""Networks sum_i c_i relu(a_i . x) on the plane, as arrays (networks, neurons, [a_1, a_2, c])."""

import itertools

import numpy as np


def _balanced(inner: np.ndarray, signs: np.ndarray) -> np.ndarray:
    inner = np.stack([inner[..., 0], np.abs(inner[..., 1])], -1)
    return np.concatenate([inner, (np.sign(signs) * np.abs(inner).max(-1))[..., None]], -1)


def draw(random: np.random.Generator, count: int, neurons: int) -> np.ndarray:
    """Members of the subset on which the inverse is stable."""
    return _balanced(random.normal(size=(count, neurons, 2)), random.normal(size=(count, neurons)))


def nudged(random: np.random.Generator, networks: np.ndarray) -> np.ndarray:
    """Nearby members. Half keep their directions, since turning a kink makes the gradients jump."""
    count, neurons, _ = networks.shape
    change = 10 ** random.uniform(-4, -0.5, (count, 1, 1)) * random.normal(size=(count, neurons, 2))
    change[::2, :, 1] = change[::2, :, 0]
    return _balanced(networks[..., :2] * (1 + change), networks[..., 2])


def gradient_gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The largest difference of the gradients. They are constant between kinks, so one point in
    each sector gives it exactly."""
    neurons = np.concatenate([first, second * [1, 1, -1]], 1)
    normals = np.arctan2(neurons[..., 1], neurons[..., 0])
    kinks = np.sort(np.concatenate([normals + np.pi / 2, normals - np.pi / 2], 1) % (2 * np.pi), 1)
    widths = np.diff(kinks, append=kinks[:, :1] + 2 * np.pi)
    middles = kinks + widths / 2
    active = np.stack([np.cos(middles), np.sin(middles)], -1) @ neurons[..., :2].mT > 0
    gaps = np.abs(active @ (neurons[..., :2] * neurons[..., 2:])).max(-1)
    return (gaps * (widths > 1e-12)).max(1)


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between the parameters, for the best order of the neurons."""
    orders = itertools.permutations(range(first.shape[1]))
    return np.min([np.abs(first - second[:, list(order)]).max((1, 2)) for order in orders], axis=0)
