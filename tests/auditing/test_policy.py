"""The whole policy as a table. No scheme runs here."""

import itertools

import pytest

from kolmoverify.auditing.policy import (
    Action,
    Equation,
    Evidence,
    Ground,
    Limit,
    OneStep,
    Seen,
    Sighting,
    decide,
)

MET, DEFECT, SILENT = OneStep
HOLDS, REFUTED, OPEN = "holds", "refuted", "inconclusive"
FIRST, MORE, SMALLER = Action
THE_LIMIT = {"order": None}
WEAK = {"pathwise": False}
SPARE = {"principal": False, "wants_paths": False}
TIED_TO_ROUGH = {"equation": Equation.ROUGH, "tied": True}


def slope(seen, short_over=0, looks=1):
    return {"slope": Sighting(seen, looks, short_over)}


def faults(hidden, seen=Seen.NOISY, short_over=0):
    return {"faults": Sighting(seen, 1, short_over, hidden)}


CLEAR, NOISY = slope(Seen.CLEAR), slope(Seen.NOISY)

# one step, what differs from a strong order 1 on a regular principal problem: verdict, ground, next
TABLE = [
    # Truncation that has not faded refutes nothing.
    (DEFECT, {"truncating": True}, OPEN, "STILL_TRUNCATING", None),
    (DEFECT, {"truncating": True} | SPARE, None, "STILL_TRUNCATING", None),
    (MET, {"truncating": True} | slope(Seen.SHORT, 64), HOLDS, "CONDITIONS_MET", None),
    # No order holds where the limit is wrong or undecided.
    (MET, CLEAR | {"limit": Limit.WRONG_PATHS}, REFUTED, "WRONG_LIMIT", None),
    (MET, CLEAR | WEAK | {"limit": Limit.WRONG_LAW}, REFUTED, "WRONG_LIMIT", None),
    (MET, CLEAR | WEAK | {"limit": Limit.WRONG_PATHS}, OPEN, "WRONG_LIMIT", None),
    (DEFECT, WEAK | {"limit": Limit.WRONG_PATHS}, REFUTED, "WRONG_LIMIT", None),
    (MET, CLEAR | {"limit": Limit.OPEN}, OPEN, "OPEN_LIMIT", None),
    # A defect refutes on any equation, whatever the slope.
    (DEFECT, CLEAR, REFUTED, "DEFECT", None),
    (DEFECT, {"equation": Equation.ROUGH}, REFUTED, "DEFECT", None),
    (MET, {"equation": Equation.ROUGH}, None, "OUTSIDE_THE_THEOREMS", None),
    (MET, {"equation": Equation.JUMPS}, None, "OUTSIDE_THE_THEOREMS", None),
    # Where whole paths are run.
    (MET, {}, HOLDS, "CONDITIONS_MET", FIRST),
    (MET, {"has_state": True}, OPEN, "NOT_RUN", FIRST),
    (MET, TIED_TO_ROUGH, OPEN, "UNRESOLVED_SLOPE", FIRST),
    (MET, SPARE, HOLDS, "CONDITIONS_MET", None),
    (SILENT, SPARE, OPEN, "NOT_RUN", FIRST),
    (SILENT, SPARE | WEAK, None, "NO_OBJECTION", None),
    (SILENT, SPARE | NOISY, None, "NO_OBJECTION", None),
    (MET, slope(Seen.BLOW_UP), OPEN, "BLOW_UP", None),
    # A deficit must be confirmed at smaller steps.
    (MET, slope(Seen.LOW), OPEN, "UNCONFIRMED_DEFICIT", SMALLER),
    (MET, slope(Seen.SHORT, 1), OPEN, "UNCONFIRMED_DEFICIT", SMALLER),
    (MET, slope(Seen.SHORT, 4), OPEN, "UNCONFIRMED_DEFICIT", SMALLER),
    (MET, slope(Seen.NOISY, 16), OPEN, "UNCONFIRMED_DEFICIT", MORE),
    (
        MET,
        {"slope": Sighting(Seen.SHORT, 2, 1, is_blurred=True)},
        OPEN,
        "UNCONFIRMED_DEFICIT",
        MORE,
    ),
    (MET, slope(Seen.SHORT, 16), REFUTED, "DEFICIT", None),
    (SILENT, slope(Seen.SHORT, 1), OPEN, "UNCONFIRMED_DEFICIT", SMALLER),
    (SILENT, SPARE | slope(Seen.SHORT, 4), REFUTED, "DEFICIT", None),
    (SILENT, CLEAR | faults(1, Seen.SHORT, 4), REFUTED, "DEFICIT", None),
    # A kink excuses a deficit, and a clean step proves less beside one.
    (
        MET,
        slope(Seen.SHORT, 16) | {"equation": Equation.KINKED},
        None,
        "OUTSIDE_THE_THEOREMS",
        None,
    ),
    (MET, NOISY | {"equation": Equation.KINKED}, OPEN, "UNRESOLVED_SLOPE", MORE),
    (MET, CLEAR | {"equation": Equation.KINKED}, HOLDS, "PATHS_SHOW_IT", None),
    # A clean step is positive evidence.
    (MET, CLEAR, HOLDS, "CONDITIONS_MET", None),
    (MET, NOISY | WEAK, HOLDS, "CONDITIONS_MET", None),
    (MET, slope(Seen.DRIFTING), HOLDS, "CONDITIONS_MET", SMALLER),
    (MET, slope(Seen.DRIFTING, looks=3), HOLDS, "CONDITIONS_MET", None),
    # A scheme that is tied to a rough equation must show its order there.
    (MET, TIED_TO_ROUGH | NOISY | WEAK, OPEN, "UNRESOLVED_SLOPE", MORE),
    (MET, TIED_TO_ROUGH | CLEAR, HOLDS, "PATHS_SHOW_IT", None),
    (MET, TIED_TO_ROUGH | slope(Seen.SHORT, 4), REFUTED, "DEFICIT", None),
    (MET, CLEAR | {"equation": Equation.JUMPS, "tied": True}, OPEN, "JUMP_CAPS_THE_ORDER", None),
    # Without one step, a slope is not enough.
    (SILENT, slope(Seen.NO_ERROR) | {"order": 3.0}, HOLDS, "NO_ERROR", None),
    (SILENT, CLEAR | {"order": 1.5}, OPEN, "BEYOND_WHOLE_PATHS", None),
    (SILENT, NOISY | faults(0.001), OPEN, "UNRESOLVED_SLOPE", MORE),
    (SILENT, CLEAR, OPEN, "FAULT_COULD_HIDE", FIRST),
    (SILENT, CLEAR | THE_LIMIT | faults(0.2), OPEN, "FAULT_COULD_HIDE", MORE),
    (SILENT, CLEAR | faults(0.01, Seen.DRIFTING), OPEN, "FAULT_COULD_HIDE", SMALLER),
    (SILENT, CLEAR | faults(float("nan")), OPEN, "FAULT_COULD_HIDE", MORE),
    (SILENT, CLEAR | faults(0.009), HOLDS, "PATHS_SHOW_IT", None),
    (SILENT, NOISY | THE_LIMIT | faults(0.009), HOLDS, "PATHS_SHOW_IT", None),
]


@pytest.mark.parametrize(("one_step", "rest", "verdict", "ground", "action"), TABLE)
def test_the_table(one_step, rest, verdict, ground, action):
    ruling = decide(Evidence(one_step=one_step, **{"order": 1.0, "pathwise": True} | rest))
    assert (ruling.verdict, ruling.ground.name, ruling.action) == (verdict, ground, action)


def test_the_table_has_every_ground():
    assert {row[3] for row in TABLE} == {ground.name for ground in Ground}


def test_the_promises_hold_for_all_evidence():
    shown = [seen for seen in Seen if seen is not Seen.NOT_RUN]
    slopes = [Sighting(), *(Sighting(seen, 1, over) for seen in shown for over in (0, 1, 4, 16))]
    planted = [Sighting(), Sighting(Seen.NOISY, 1, 0, 0.02), Sighting(Seen.NOISY, 1, 0, 0.005)]
    either = (False, True)
    for fields in itertools.product(
        (None, 0.5, 1.5), either, OneStep, slopes, planted, Limit, Equation, either, either
    ):
        e = Evidence(*fields)
        verdict = decide(e).verdict
        if verdict == HOLDS:
            assert e.limit is Limit.RIGHT and e.one_step is not DEFECT and not e.slope.short_over
            resolved = e.faults.hidden_fault < 0.01 or e.slope.seen is Seen.NO_ERROR
            assert e.one_step is MET or resolved
        if verdict == REFUTED and e.one_step is MET and e.limit in (Limit.RIGHT, Limit.OPEN):
            smooth = e.equation in (Equation.REGULAR, Equation.KINKED)
            assert e.slope.seen is Seen.SHORT and e.slope.short_over >= (16 if smooth else 4)
