import json

import pytest
from typer.testing import CliRunner

from kolmoverify.cli import app
from kolmoverify.evidence import Verdict
from kolmoverify.studies.catalogue import CLAIMS, STUDIES, verify

# The rates study has a test of its own, and training takes too long for every run.
OTHERS = [name for name, claim in CLAIMS.items() if claim not in STUDIES["rates"].claims]
QUICK = [name for name in OTHERS if name != "training-without-the-curse"]


@pytest.mark.parametrize("name", QUICK)
def test_the_claim_holds_and_its_controls_are_refuted(name, seed):
    report = verify(name, seed=seed)
    assert report.verdict == "holds", report.reason
    assert any(
        f.role in ("control", "erratum") and f.verdict is Verdict.REFUTED for f in report.findings
    )


@pytest.mark.slow
@pytest.mark.parametrize("offset", range(10))
def test_verdicts_are_the_same_for_10_seeds(offset, seed):
    report = verify(OTHERS, seed=10 * seed + offset)
    assert report.verdict == "holds", report.reason


def test_the_command_shows_errata_and_what_was_not_run(tmp_path):
    result = CliRunner().invoke(app, ["verify", "zigzag", "toy_training", f"--out={tmp_path}"])
    assert result.exit_code == 0
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [f["verdict"] for f in findings if f["role"] in ("erratum", "not-run")] == [
        "refuted",
        None,
    ]
    assert "Wrong as printed" in (tmp_path / "report.html").read_text()
    misspelt = CliRunner().invoke(app, ["verify", "zigzags"])
    assert (misspelt.exit_code, "try zigzag" in misspelt.output) == (2, True)
