"""Brownian increments and areas, from counter-based normals."""

from kolmoverify.noise.brownian import MAX_STREAM, BrownianPaths, area, sources_for, wedge
from kolmoverify.noise.inputs import INPUTS, NEEDS, SOURCES, Increments, Input, Noise, shape_of
from kolmoverify.noise.joining import join, join_steps
from kolmoverify.noise.kernel import GROUP, NODES_PER_NORMAL, PATHS_PER_WORD
from kolmoverify.noise.normals import MAX_NORMALS_PER_PATH, MAX_STEPS, Normals

__all__ = [
    "GROUP",
    "INPUTS",
    "MAX_NORMALS_PER_PATH",
    "MAX_STEPS",
    "MAX_STREAM",
    "NEEDS",
    "NODES_PER_NORMAL",
    "PATHS_PER_WORD",
    "SOURCES",
    "BrownianPaths",
    "Increments",
    "Input",
    "Noise",
    "Normals",
    "area",
    "join",
    "join_steps",
    "shape_of",
    "sources_for",
    "wedge",
]
