"""Every number that steers a run. A checkpoint stores them, so it owes nothing to a cost model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kolmoverify.multilevel import Tilt


@dataclass(frozen=True)
class Sampling:
    """How labels are drawn, and what they cost. Work is counted in normals drawn."""

    first_steps: int
    """Every grid refines the one with this many steps."""
    step_work: float
    end_work: float
    """Of one path's step, and of its start and payoff."""
    unit: float = 1.0
    """Labels are payoffs over this, so that their powers stay within float64."""
    tilt: Tilt | None = None


@dataclass(frozen=True)
class Fit:
    """How the default recipe learns. u has about this `centre` and `spread`, in label units."""

    centre: float
    spread: float
    no_gradients: str
    """Why gradient labels are not used, or ""."""
    widths: tuple[int, ...]
    batch: int
    samples: int
    """For each point of a batch."""
    batches_per_draw: int
    search_points: int
    refits_first_level: bool
    refit_share: float
    refit_points: int
    round_work: float


@dataclass(frozen=True)
class Check:
    """How the error is measured."""

    points: int
    work: float
    search_points: int
    search_steps: int
    least_steps: int
    """No bias is believed on fewer steps, and none is measured on more than `most_steps`."""
    most_steps: int
    tail_steps: int
    """The fewest that reach the tails."""
    plain_paths: int
    """That the search of the tails drew."""
    unweighed: float
    """The size of an outcome that it met, but whose chance it could not tell."""
    farthest: float
    """If outcomes still grew where it ended, what the largest would add to the mean there."""
    doubt: str
    """Why no error can be given, or ""."""


@dataclass(frozen=True)
class Plan:
    """`steps` are the step counts of the levels."""

    steps: tuple[int, ...]
    sampling: Sampling
    fit: Fit
    check: Check

    def header(self) -> dict[str, Any]:
        """Each key is named here, so that renaming a field cannot change a file's meaning."""
        sampling, fit, check = self.sampling, self.fit, self.check
        return {
            "steps": list(self.steps),
            "first_steps": sampling.first_steps,
            "step_work": sampling.step_work,
            "end_work": sampling.end_work,
            "unit": sampling.unit,
            "tilt": None if sampling.tilt is None else sampling.tilt.header(),
            "centre": fit.centre,
            "spread": fit.spread,
            "no_gradients": fit.no_gradients,
            "widths": list(fit.widths),
            "batch": fit.batch,
            "samples": fit.samples,
            "batches_per_draw": fit.batches_per_draw,
            "search_points": fit.search_points,
            "refits_first_level": fit.refits_first_level,
            "refit_share": fit.refit_share,
            "refit_points": fit.refit_points,
            "round_work": fit.round_work,
            "error_points": check.points,
            "error_work": check.work,
            "error_search_points": check.search_points,
            "error_search_steps": check.search_steps,
            "least_steps": check.least_steps,
            "most_steps": check.most_steps,
            "tail_steps": check.tail_steps,
            "plain_paths": check.plain_paths,
            "unweighed": check.unweighed,
            "farthest": check.farthest,
            "doubt": check.doubt,
        }

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Plan":
        """Raises KeyError for the part of a plan that a file of format 1 holds."""
        sampling = Sampling(
            first_steps=header["first_steps"],
            step_work=header["step_work"],
            end_work=header["end_work"],
            unit=header["unit"],
            tilt=None if header["tilt"] is None else Tilt.from_header(header["tilt"]),
        )
        fit = Fit(
            centre=header["centre"],
            spread=header["spread"],
            no_gradients=header["no_gradients"],
            widths=tuple(header["widths"]),
            batch=header["batch"],
            samples=header["samples"],
            batches_per_draw=header["batches_per_draw"],
            search_points=header["search_points"],
            refits_first_level=header["refits_first_level"],
            refit_share=header["refit_share"],
            refit_points=header["refit_points"],
            round_work=header["round_work"],
        )
        check = Check(
            points=header["error_points"],
            work=header["error_work"],
            search_points=header["error_search_points"],
            search_steps=header["error_search_steps"],
            least_steps=header["least_steps"],
            most_steps=header["most_steps"],
            tail_steps=header["tail_steps"],
            plain_paths=header["plain_paths"],
            unweighed=header["unweighed"],
            farthest=header["farthest"],
            doubt=header["doubt"],
        )
        return cls(tuple(header["steps"]), sampling, fit, check)
