import json
import subprocess
import sys

import pandas
import pytest

from kolmoverify.studies import rates


def test_the_command_confirms_the_rates_and_writes_its_report(tmp_path, seed):
    command = [sys.executable, "-m", "kolmoverify.studies.rates", f"--seed={seed}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    folder = tmp_path / "reports/rates"
    assert json.loads((folder / "report.json").read_text())["verdict"] == "holds"
    table = pandas.read_csv(folder / "findings.csv")
    assert set(table.verdict[table.role == "control"]) == {"refuted"}
    assert len(list(folder.glob("*.png"))) == (folder / "report.html").read_text().count("<img") > 5


@pytest.mark.slow
def test_verdicts_are_the_same_for_20_seeds(seed):
    reports = [rates.STUDY.run(20 * seed + k) for k in range(20)]
    failed = [report.reason for report in reports if report.verdict != "holds"]
    assert not failed, "\n".join(failed)
