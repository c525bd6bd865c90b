import errno
import json
import math
import os
import shutil
from pathlib import Path

import pandas
import pytest

from kolmoverify.errors import InputError
from kolmoverify.evidence import Finding, Plot, Report, Series, Verdict
from kolmoverify.report import files, ownership, print_report, publish, write_report

ROOT = Path(__file__).parents[2]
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
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_that_fills_after(3))
        with pytest.raises(InputError, match="could not be written: No space left"):
            write_report(report("second"), tmp_path)
    assert contents() == before
    write_report(report("second"), tmp_path)
    assert {name for name in contents() if name.endswith(".png")} == {"mine.png", "second.png"}


def disk_that_fills_after(count):
    room = iter(range(count))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return sync


@pytest.fixture
def quick_plots(monkeypatch):
    monkeypatch.setattr(files, "draw", lambda plot: b"a picture")


@pytest.mark.parametrize("earlier", ["none", "today's", "of 0.2.0"])
@pytest.mark.parametrize(
    "name", ["order.png", "findings.csv", "points.csv", "report.html", "report.json"]
)
def test_a_file_that_the_user_wrote_or_edited_is_kept(tmp_path, name, earlier, quick_plots):
    if earlier == "today's":
        write_report(report("order"), tmp_path)
    elif earlier == "of 0.2.0":
        shutil.copytree(ROOT / "tests/stored/report-1", tmp_path, dirs_exist_ok=True)
    with (tmp_path / name).open("ab") as file:
        file.write(b"\n")
    theirs = (tmp_path / name).read_bytes()
    for _ in range(2):  # the second report replaces the first, under the other name
        with pytest.warns(UserWarning, match=f"{name} is not as a report wrote it"):
            write_report(report("order"), tmp_path)
        assert (tmp_path / name).read_bytes() == theirs
        assert (tmp_path / name.replace(".", "-2.")).exists()
        assert len(list(tmp_path.iterdir())) == 6


def test_a_copy_and_a_link_are_the_users(tmp_path, quick_plots):
    write_report(report(), tmp_path)
    shutil.copy(tmp_path / "report.json", tmp_path / "report-2.json")
    (tmp_path / "first.png").rename(tmp_path / "mine.png")
    (tmp_path / "first.png").symlink_to("mine.png")
    write_report(report("second"), tmp_path)
    assert {"report-2.json", "first.png", "mine.png"} < set(os.listdir(tmp_path))


@pytest.mark.parametrize("folder", ["tests/stored/report-1", "reports/rates", "reports/verify"])
def test_the_stored_reports_can_be_renewed(folder):
    assert ownership.written_by_reports(ROOT / folder) == set((ROOT / folder).iterdir())


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="could not be written"):
        publish(lambda: 1 / 0, tmp_path / "file" / "report")


def test_the_findings_are_printed_even_if_the_disk_is_full(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", disk_that_fills_after(0))
    with pytest.raises(InputError, match="Free some space"):
        publish(report, tmp_path)
    assert "Verdict: refuted" in capsys.readouterr().out


def test_a_command_may_name_a_file_in_another_encoding(tmp_path, quick_plots):
    command = "kolmoverify audit " + os.fsdecode("caf\xe9.py".encode("latin-1"))
    assert "kolmoverify audit caf" in write_report(report(), tmp_path, command).read_text()
