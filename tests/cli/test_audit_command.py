import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kolmoverify.cli import app

SCHEMES = """\
import sys
import kolmoverify as kv

@kv.scheme(strong=1.0, noise="scalar")
def euler(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)

@kv.scheme(strong=1.0, noise="scalar")
def milstein(sde, t, x, h, noise):
    return euler(sde, t, x, h, noise) + sde.ito_correction(t, x) * (noise.dW**2 - h)

@kv.scheme(noise="scalar")
def fragile(sde, t, x, h, noise):
    return euler(sde, t, x, h, noise) + 0 * (6 - x).log()

def raises(sde, t, x, h, noise):
    return x + noise.H

def quits(sde, t, x, h, noise):
    sys.exit(0)

def misshapen(sde, t, x, h, noise):
    return x[:, 0]

def nan(sde, t, x, h, noise):
    return x * float("nan")

model = kv.SDE(lambda t, x: -x, lambda t, x: x.cos(), 1)
own = kv.Problem(model, payoff=lambda x: x[:, 0] ** 2, name="mine")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SCHEMES)
    (tmp_path / "broken.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "imports.py").write_text("import not_installed\n")
    return lambda command: CliRunner().invoke(app, command.split())


@pytest.mark.parametrize(
    ("target", "status", "verdict"),
    [
        ("mine.py:euler", 1, "refuted"),
        ("mine.py:milstein --sde mine.py:own", 0, "holds"),
        ("mine.py:fragile", 3, "inconclusive"),
        ("mine:euler --strong 0.5", 0, "holds"),
        ("mine.py:milstein --seconds 1e-3", 3, "inconclusive"),
    ],
)
def test_verdicts_set_the_exit_status(run, tmp_path, target, status, verdict):
    result = run(f"audit {target} --out out")
    assert result.exit_code == status, result.output
    assert json.loads((tmp_path / "out/report.json").read_text())["verdict"] == verdict
    assert f"Verdict: {verdict}" in result.output


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing.py:f", "missing.py is not a file"),
        ("mine.py:eular", "choose from euler, milstein"),
        ("broken.py:f", "broken.py, line 2: SyntaxError"),
        ("imports.py:f", "imports.py, line 1: ModuleNotFoundError"),
        ("mine.py:raises", "mine.py, line 17: AttributeError: noise.H was not asked for"),
        ("mine.py:quits", "mine.py, line 20: SystemExit"),
        ("mine.py:misshapen", "misshapen returned shape"),
        ("mine.py:nan", "nan returned NaN"),
        ("mine.py:own", "@kv.scheme"),
        ("no_module:f", "no module is named"),
        ("eular", "choose from euler"),
        ("euler --strong 0.7", "multiple of 0.5"),
        ("euler --strong high", "Invalid value for '--strong'"),
        ("euler --out mine.py/report", "Not a directory"),
    ],
)
def test_wrong_input_exits_with_2(run, target, message):
    result = run(f"audit {target}")
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("failure", "status"), [(RuntimeError, 4), (SystemExit(1), 4), (KeyboardInterrupt, 130)]
)
def test_a_crash_is_no_verdict(run, monkeypatch, failure, status):
    def crash(*arguments, **options):
        raise failure

    monkeypatch.setattr("kolmoverify.api.audit", crash)
    assert run("audit euler").exit_code == status


def test_help_imports_nothing_heavy():
    script = (
        "import sys, kolmoverify.cli; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
