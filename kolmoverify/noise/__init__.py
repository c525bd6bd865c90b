"""Brownian increments and areas, from counter-based normals."""

from kolmoverify.noise.brownian import MAX_STREAM, BrownianPaths, wedge
from kolmoverify.noise.inputs import INPUTS, NEEDS, Increments, Input, Noise, shape_of
from kolmoverify.noise.joining import Coarsener, join
from kolmoverify.noise.normals import MAX_NORMALS_PER_PATH, MAX_STEPS, Normals

__all__ = [
    "INPUTS",
    "MAX_NORMALS_PER_PATH",
    "MAX_STEPS",
    "MAX_STREAM",
    "NEEDS",
    "BrownianPaths",
    "Coarsener",
    "Increments",
    "Input",
    "Noise",
    "Normals",
    "join",
    "shape_of",
    "wedge",
]
