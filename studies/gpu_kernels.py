"""Assemble every built-in scheme and functional for a GPU. It needs NVIDIA's ptxas, and no card."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import kolmoverify as kv
from kolmoverify.fusion import gpu
from kolmoverify.fusion.program import Program, Routine
from kolmoverify.schemes import BUILT_IN, quickest_form
from kolmoverify.simulation import Grid, Setup
from kolmoverify.simulation.course import Course
from kolmoverify.simulation.programs import program_for
from kolmoverify.simulation.routes import outline_of

CAPABILITIES, MOST_DIM = (80, 90), 4
FUNCTIONALS: dict[str, Callable[[], kv.PathFunctional]] = {
    "asian": lambda: kv.asian(lambda mean: mean[:, 0]),
    "lookback": lambda: kv.lookback(lambda x, lowest, highest: lowest[:, 0]),
    "barrier": lambda: kv.barrier(lambda x: x[:, 0], lower=0.5, upper=2.0),
}


class Assembled(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


def ptxas() -> str | None:
    """From the CUDA toolkit, or from the package nvidia-cuda-nvcc-cu12."""
    packaged = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin")
    return shutil.which("ptxas") or shutil.which("ptxas", path=packaged)


def equation_for(scheme: str, dim: int) -> kv.SDE:
    """A double well in each coordinate, with noise of the widest class that the scheme takes."""

    def diffusion(t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        widest = BUILT_IN[scheme].classes[-1]
        if widest == "additive":
            return torch.full_like(x, 0.3)
        return 0.3 + 0.2 * (x.roll(1, 1) if widest == "general" else x)

    return kv.SDE(lambda t, x: x - x**3, diffusion, dim)


def program_of(
    scheme: str, dim: int, functional: str | None, steps: tuple[int, ...]
) -> tuple[Program, list[Routine]]:
    setup = Setup.of(equation_for(scheme, dim), 0.7, 1.0)
    watched = FUNCTIONALS[functional]() if functional else None
    stepper = setup.stepper(quickest_form(BUILT_IN[scheme], setup.sde), watched, compile=True)
    grids = [Grid.uniform(0.0, 1.0, count) for count in steps]
    course = Course([stepper] * len(grids), grids, [()] * len(grids))
    made = program_for(outline_of(course, list(range(len(grids))), torch.float64))
    routines = [stepper.routine(grid, 1) for grid in grids]
    return made.program, [*routines, *made.helpers]


def level_source(scheme: str, dim: int, functional: str | None = None) -> str:
    """A coupled level: a fine and a coarse path in each thread."""
    return gpu.gpu_source(*program_of(scheme, dim, functional, (16, 8)))


def assembled(ptx: str, capability: int) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [str(ptxas()), f"-arch=sm_{capability}", "-v", "kernel.ptx"]
        said = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr
    patterns = (r"(\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
    return Assembled(*(max(map(int, re.findall(pattern, said))) for pattern in patterns))


def instructions_per_step(ptx: str, steps_per_round: int) -> float:
    """In the time loop, which is the longest span from a label to a branch back to it."""
    lines = ptx[ptx.index(".entry run") :].splitlines()
    labels = {line.split(":")[0]: n for n, line in enumerate(lines) if line.startswith("$L")}
    branches = [(n, re.search(r"bra\S*\s+(\S+);", line)) for n, line in enumerate(lines)]
    loops = [lines[labels[found[1]] : n + 1] for n, found in branches if found]
    return max(sum(line.endswith(";") for line in loop) for loop in loops) / steps_per_round


def row(scheme: str, functional: str | None) -> dict[str, object]:
    found: dict[str, object] = {"Scheme": scheme, "Functional": functional or ""}
    worst = Assembled(0, 0, 0)
    for dim in range(1, MOST_DIM + 1):
        program, routines = program_of(scheme, dim, functional, (16,))
        plain = gpu.ptx(gpu.gpu_source(program, routines), max(CAPABILITIES))
        level = gpu.ptx(level_source(scheme, dim, functional), max(CAPABILITIES))
        results = [assembled(ptx, each) for ptx in (plain, level) for each in CAPABILITIES]
        worst = Assembled(*map(max, worst, *results))
        loop = next(each for each in program.body if hasattr(each, "counter"))
        instructions = instructions_per_step(plain, loop.body[-1].count)
        found[f"d = {dim}"] = f"{results[1].registers} / {results[3].registers}; {instructions:.0f}"
    return found | {"Spilled bytes": worst.spilled_bytes, "Stack bytes": worst.stack_bytes}


def main() -> None:
    from recording import table, write

    rows = [row(name, None) for name in BUILT_IN] + [row("milstein", name) for name in FUNCTIONALS]
    said = subprocess.check_output([str(ptxas()), "--version"], text=True)
    version = re.findall(r"release ([0-9.]+)", said)[0]
    body = [
        f"Assembled by ptxas {version}, in float64. **None of these "
        "has run on a GPU.** Each cell has the registers on sm_90 of a plain path / of a coupled "
        "level, and then the PTX instructions in one step of a plain path, the noise included and "
        "Newton's loop counted once. The bytes are the most over both forms, sm_80 and sm_90. The "
        "equation is a double well, with noise of the widest class that the scheme takes.",
        table(rows),
    ]
    write(
        "benchmarks/gpu-kernels.md",
        "Kernels for a GPU",
        "python studies/gpu_kernels.py",
        body,
        packages=("llvmlite",),
    )


if __name__ == "__main__":
    main()
