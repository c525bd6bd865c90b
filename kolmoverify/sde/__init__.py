"""The equation, its calculus, and what is known of its coefficients."""

from kolmoverify.sde.conversion import rough_point
from kolmoverify.sde.derivatives import jacobian, linearize
from kolmoverify.sde.equation import SDE, Time, require_sde
from kolmoverify.sde.preparing import prepare
from kolmoverify.sde.states import spread_rows
from kolmoverify.sde.structure import CALCULI, NOISE_CLASSES, Structure, containing
from kolmoverify.sde.switches import TimeSeries
from kolmoverify.sde.timing import Timing, scan_time

__all__ = [
    "CALCULI",
    "NOISE_CLASSES",
    "SDE",
    "Structure",
    "Time",
    "TimeSeries",
    "Timing",
    "containing",
    "jacobian",
    "linearize",
    "prepare",
    "require_sde",
    "rough_point",
    "scan_time",
    "spread_rows",
]
