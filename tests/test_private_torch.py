import pathlib
import re
import subprocess
import sys

import kolmoverify as kv

WITHOUT_THE_NAMES = """
import logging, pkgutil, torch

def missing(name):
    raise AttributeError(name)

pkgutil.resolve_name = missing
import kolmoverify as kv

logging.basicConfig(level=logging.INFO)
sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: x * (t >= 0.3), dim=2)
ends = kv.simulate(sde, "milstein", x0=1.0, T=1.0, steps=4, paths=8, seed=0, compile=True)
print(float(ends.sum()))
"""


def test_without_the_private_names_nothing_is_compiled_and_the_paths_are_the_same():
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_NAMES], capture_output=True, text=True, check=True
    )
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: x * (t >= 0.3), dim=2)
    ends = kv.simulate(sde, "milstein", x0=1.0, T=1.0, steps=4, paths=8, seed=0)
    assert abs(float(run.stdout) - float(ends.sum())) < 1e-12
    assert "this torch lacks torch.utils._python_dispatch" in run.stderr


def test_no_other_file_names_anything_private_of_torch():
    private = re.compile(r"torch(\.\w+)*\._[A-Za-z]|\._(is_view|is_zerotensor|version|schema)\b")
    package = pathlib.Path(kv.__file__).parent
    naming = {path.name for path in package.rglob("*.py") if private.search(path.read_text())}
    assert naming == {"private_torch.py"}
