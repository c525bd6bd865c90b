import json
import math

import pandas
import pytest

from kolmoverify.evidence import Finding, Plot, Report, Series, Verdict
from kolmoverify.report import files, print_report, write_report

NAME = '=<script>document.title="ran"</script>[/bold] $\\x^$'


def report(name="first"):
    series = (
        Series(NAME, [1, 2, 4], [1, math.nan, math.inf], left_out=("", "blow-up", "blow-up")),
    )
    plots = (Plot(NAME, NAME, "y", series),)
    return Report(
        NAME, (Finding(name, NAME, Verdict.REFUTED, NAME, estimate=math.nan, plots=plots),), 0, 0.0
    )


def test_users_text_stays_text(tmp_path, capsys):
    page = write_report(report(), tmp_path).read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "http" not in page
    assert pandas.read_csv(tmp_path / "findings.csv").statement[0] == f"'{NAME}"
    stored = json.loads((tmp_path / "report.json").read_text())
    assert (stored["version"], stored["verdict"], stored["title"]) == (1, "refuted", NAME)
    assert stored["findings"][0]["estimate"] is None
    print_report(report())
    assert NAME in capsys.readouterr().out


def test_a_new_report_replaces_the_old_one_whole_or_not_at_all(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "mine.png").write_bytes(b"kept")
    write_report(report(), tmp_path)
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(files, "draw", lambda plot: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write_report(report("second"), tmp_path)
    assert contents() == before
    write_report(report("second"), tmp_path)
    assert {name for name in contents() if name.endswith(".png")} == {"mine.png", "second.png"}
