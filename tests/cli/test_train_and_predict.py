import errno
import io
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from typer.testing import CliRunner

import kolmoverify as kv
from kolmoverify.cli import app
from kolmoverify.cli.outputs import Outputs

PROBLEM = """\
import kolmoverify as kv
sde = kv.SDE(lambda t, x: 0 * x, lambda t, x, sigma: sigma + 0 * x, 1)
problem = kv.Kolmogorov(
    sde, lambda x: x[:, 0] ** 2, -2, 2000, 1.0, {"sigma": (0.1, 1.0)}, "euler", name="=$x^$ <b>"
)
"""
POINTS = np.array([[1.5, 0.25], [-1.0, 0.5], [1234.0, 0.75]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "mine.py").write_text(PROBLEM)
    result = CliRunner().invoke(
        app, ["train", f"{folder}/mine.py:problem", "--steps=200", f"--out={folder}/m.safetensors"]
    )
    assert result.exit_code == 0, result.output
    return folder


def test_train_writes_the_model_its_history_and_plots(folder):
    assert {path.name for path in folder.glob("m[-.]*")} == {
        "m.safetensors",
        "m-history.csv",
        "m-error.png",
        "m-slices.png",
    }
    assert pandas.read_csv(folder / "m-history.csv").step.iloc[-1] == 200
    before = (folder / "m.safetensors").read_bytes()
    again = CliRunner().invoke(app, ["train", "toy", f"--out={folder}/m.safetensors"])
    assert (again.exit_code, "--overwrite" in again.output) == (2, True)
    assert (folder / "m.safetensors").read_bytes() == before


def test_a_killed_run_resumes_to_the_same_model(folder, tmp_path):
    arguments = [
        "train",
        f"{folder}/mine.py:problem",
        "--steps=200",
        f"--out={tmp_path}/m.safetensors",
    ]
    saving_often = (
        "import runpy, kolmoverify.learning.training as t; t.CHECKPOINT_SECONDS = 0.2; "
        "runpy.run_module('kolmoverify', run_name='__main__')"
    )
    with subprocess.Popen([sys.executable, "-c", saving_often, *arguments]) as process:
        while process.poll() is None and not (tmp_path / "m.safetensors.checkpoint").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in CliRunner().invoke(app, arguments).output
    resumed, unbroken = (kv.load(place / "m.safetensors") for place in (tmp_path, folder))
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters()))


def train_toy(out, *options):
    return CliRunner().invoke(app, ["train", "toy", "--steps=30", f"--out={out}", *options])


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen during a training, which a stored model stands in for."""

    def arrange(event, status="finished"):
        def solve(*_, checkpoint, **__):
            checkpoint.write_text("the state")
            event()
            solution = kv.load(Path(__file__).parents[1] / "stored" / "model-1.safetensors")
            solution.record = replace(solution.record, status=status)
            return solution

        monkeypatch.setattr(kv, "solve", solve, raising=False)

    return arrange


def texts(folder):
    """Each file's name, with its content if that is short."""
    return {p.name: p.read_text() if p.stat().st_size < 30 else ... for p in folder.iterdir()}


def test_a_model_that_appears_meanwhile_is_kept_and_so_is_the_work(tmp_path, meanwhile):
    meanwhile(lambda: [(tmp_path / name).write_text("theirs") for name in ("m", "m-2-error.png")])
    result = train_toy(tmp_path / "m")
    assert (result.exit_code, f"this model is {tmp_path}/m-2" in result.output) == (2, True)
    ours = dict.fromkeys(["m-2", "m-2-history.csv", "m-2-error-2.png", "m-2-slices.png"], ...)
    assert texts(tmp_path) == ours | {"m": "theirs", "m-2-error.png": "theirs"}
    assert kv.load(tmp_path / "m-2").record.steps == 40


def test_a_resumed_run_replaces_only_what_it_wrote_itself(tmp_path, meanwhile):
    meanwhile(lambda: None, "interrupted")
    assert train_toy(tmp_path / "m").exit_code == 130
    meanwhile(lambda: (tmp_path / "m-history.csv").write_text("edited"))
    assert train_toy(tmp_path / "m").exit_code == 0
    ours = dict.fromkeys(["m", "m-history-2.csv", "m-error.png", "m-slices.png"], ...)
    assert texts(tmp_path) == ours | {"m-history.csv": "edited"}
    assert kv.load(tmp_path / "m").record.status == "finished"


def test_a_second_run_with_the_same_out_stops_before_its_work(tmp_path):
    with Outputs(tmp_path / "m", overwrite=False).reserved():
        (tmp_path / "m.checkpoint").write_text("the first run's")
        second = train_toy(tmp_path / "m", "--overwrite")
    assert (second.exit_code, "in use by another run" in second.output) == (2, True)
    assert texts(tmp_path) == {"m.checkpoint": "the first run's"}


def test_a_problem_that_changes_the_directory_moves_no_output(tmp_path, meanwhile, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "m").write_text("theirs")
    monkeypatch.chdir(tmp_path)
    meanwhile(lambda: os.chdir("data"))
    assert train_toy("m", "--overwrite").exit_code == 0
    assert texts(tmp_path / "data") == {"m": "theirs"} and (tmp_path / "m").exists()


def test_a_closed_output_is_no_verdict(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(SystemExit, match="0"):
        app(["samples", "3,8,1", "--eps=0.1"])


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_keeps_the_checkpoint(tmp_path, meanwhile, monkeypatch):
    meanwhile(lambda: monkeypatch.setattr(os, "fsync", full_disk))
    result = train_toy(tmp_path / "m")
    assert (result.exit_code, texts(tmp_path)) == (2, {"m.checkpoint": "the state"})
    assert "No space left" in result.output and "m.checkpoint" in result.output


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_predictions_is_an_error(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "points.csv").write_text(FORMS["clean"])
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="2"):
            app(["predict", f"{folder}/m.safetensors", f"{tmp_path}/points.csv"])
    assert "the output could not be written: No space left" in capsys.readouterr().err


def predict(folder, tmp_path, content, *options):
    (tmp_path / "points.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return CliRunner().invoke(
        app, ["predict", f"{folder}/m.safetensors", f"{tmp_path}/points.csv", *options]
    )


FORMS = {
    "clean": "x,sigma\n1.5,0.25\n-1,0.5\n1234,0.75\n",
    "semicolons and decimal commas": "x;sigma\n1,5;0,25\n-1;0,5\n1234;0,75\n",
    "tabs and decimal commas": "x\tsigma\n1,500\t0,250\n-1,000\t0,500\n1234,000\t0,750\n",
    "a typeset minus": "x,sigma\n1.5,0.25\n\N{MINUS SIGN}1,0.5\n1234,0.75\n",
    "quoted decimal commas": 'x,sigma\n"1,5","0,25"\n-1,"0,5"\n1234,"0,75"\n',
    "tabs": "x\tsigma\n1.5\t0.25\n-1\t0.5\n1234\t0.75",
    "byte-order mark and Windows line ends": "\ufeffx,sigma\r\n1.5,0.25\r\n-1,0.5\r\n1234,0.75\r\n",
    "blank rows": "\nx,sigma\n\n1.5,0.25\n,\n-1,0.5\n  \n1234,0.75\n\n",
    "title": "Run 7, January\n\nx,sigma\n1.5,0.25\n-1,0.5\n1234,0.75\n",
    "no header": "1.5,0.25\n-1,0.5\n1234,0.75\n",
    "title and no header": "My points\n1,5;0,25\n-1;0,5\n1234;0,75\n",
    "letter case and spaces": " X , Sigma\n1.5, 0.25\n-1 ,0.5\n1.234e3,.75\n",
    "extra and reordered columns": 'note,sigma,u,x\n"a, b",0.25,9,1.5\n,0.5,9,-1\nc,0.75,9,1234\n',
    "trailing separators": "x,sigma\n1.5,0.25,\n-1,0.5,\n1234,0.75,\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(folder, tmp_path, form):
    result = predict(folder, tmp_path, FORMS[form])
    assert result.exit_code == 0, result.output
    expected = kv.load(folder / "m.safetensors")(POINTS)
    np.testing.assert_allclose(pandas.read_csv(io.StringIO(result.stdout)).u, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,sigma\n1,0.5\n\n2,\n", "line 4, column sigma: the cell is empty"),
        ("x,sigma\n1,0.5\n2\n", "line 3, column sigma: the cell is empty"),
        ("x,sigma\n1,nan\n", "line 2, column sigma: 'nan'"),
        ("x,sigma\n1,5,0,25\n", "line 2 has more than the 2 cells"),
        ("x,sigma\n1,5,0.25\n", "line 2 has more than the 2 cells"),
        ("x,vol\n1,0.5\n", "lacks sigma"),
        ("x,X,sigma\n1,1,0.5\n", "2 columns named x"),
        ("1,0.5,7\n", "add a header"),
        ("1.5x,0.5\n2,0.5\n", "'1.5x' is not a finite number"),
        ("x\tsigma\n1,234\t1\n", "decimals or thousands"),
        ("x\tsigma\n1,234\t5e-1\n", "decimals or thousands"),
        ("x\tsigma\n1,234\t1\n1E3\t1\n", "decimals or thousands"),
        ("x\tsigma\n1,234\t0.5\n", "among decimal points"),
        ("x|sigma|note\n1,234|1|0,5\n", "decimals or thousands"),
        ('x,sigma\n"1,234",5e-1\n', "decimals or thousands"),
        ("x;sigma;price\n1,234;1;9.95\n", "decimals or thousands"),
        ("x\tsigma\tprice\n1.234\t1\t9,95\n", "decimals or thousands"),
        ("x;sigma\n1.234;5e-1\n", "decimals or thousands"),
        ("x;sigma\n1.234;0,5\n", "among decimal points"),
        ("x;sigma\n1.234;1\n", "decimals or thousands"),
        ("x,sigma\n1_0,0.5\n", "'1_0' is not a finite number"),
        ('x,sigma,note\n1,0.5,"open\n2,0.5,b\n', "is not a table"),
        ('note,x,sigma\n"two\nlines",1,0.5\n,,0.5\n', "line 4, column x: the cell is empty"),
        ("x,sigma\n", "no points"),
        ("", "no points"),
        ("x,sigma\n1,0.5\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unclear_file_gets_a_message(folder, tmp_path, content, message):
    result = predict(folder, tmp_path, content)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_no_row_is_shifted_between_blocks(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kolmoverify.cli.points.CELLS_AT_ONCE", 7)
    rows = "".join(f"{x};0,5;row {x}\n" + "\n" * (x % 3) for x in range(50))
    table = pandas.read_csv(io.StringIO(predict(folder, tmp_path, f"x;sigma;id\n{rows}").stdout))
    assert table.id.tolist() == [f"row {x}" for x in range(50)]
    expected = kv.load(folder / "m.safetensors")([[x, 0.5] for x in range(50)])
    np.testing.assert_allclose(table.u, expected, rtol=1e-14)


@pytest.mark.parametrize(("mark", "status"), [(".", 0), (",", 2)])
def test_a_stated_decimal_mark_is_kept_to(folder, tmp_path, mark, status):
    assert predict(folder, tmp_path, "x;sigma\n1.234;1\n", f"--decimal={mark}").exit_code == status


def test_text_is_printed_whatever_the_locale(folder, tmp_path):
    (tmp_path / "points.csv").write_text("x,sigma,note\n1,0.5,Zoë\n", encoding="utf-8")
    arguments = ["predict", f"{folder}/m.safetensors", f"{tmp_path}/points.csv"]
    assert "Zoë".encode() in CliRunner(charset="ascii").invoke(app, arguments).stdout_bytes


def test_text_stays_text_and_points_outside_are_flagged(folder, tmp_path):
    result = predict(folder, tmp_path, "x,sigma,note\n-5,0.5,=1+1\n")
    assert "-5,0.5,'=1+1," in result.stdout
    assert "outside the box" in result.stderr
