"""Run the GPU tests and benchmarks, and write their tables. Name parts to run only those.

The parts come in the order of what they tell. The first three should take under five minutes, and
a part that fails does not stop the later ones.
"""

import functools
import importlib.util
import logging
import os
import subprocess
import sys
import traceback
from typing import Annotated

import typer
from hand_written import STEPS_IN_C, cuda_kernel
from loops import torch_loop
from recording import REPORTS, Row, best_of, seconds, table, write
from workloads import WORKLOADS, Workload

from kolmoverify import arguments, exits

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card

STEPS = 256
PARTS = ("kernels", "simulation", "jobs", "tests", "training", "thesis")
TESTS = "-m pytest -m gpu -o addopts=--import-mode=importlib tests/test_devices.py"


def rivals(device: str) -> dict[str, object]:
    """diffrax takes part only where JAX can use the device."""
    if importlib.util.find_spec("diffrax") and importlib.util.find_spec("torchsde"):
        import jax
        import peers

        if device == "cpu" or jax.default_backend() == "gpu":
            return {"torch loop": torch_loop, "diffrax": peers.diffrax_wide}
    return {"torch loop": torch_loop}


def row(job: Workload, entries: int, device: str) -> Row:
    paths = entries // job.dim
    runs = {"kolmoverify": functools.partial(job.simulate, paths, STEPS, device, compile=True)}
    first, mean = seconds(runs["kolmoverify"]), runs["kolmoverify"]()
    runs["defaults"] = functools.partial(job.simulate, paths, STEPS, device)
    by_hand = {"hand-written": cuda_kernel} if device != "cpu" and job.name in STEPS_IN_C else {}
    for name, peer in (by_hand | rivals(device)).items():
        runs[name] = peer(job, paths, STEPS, device)
        assert abs(runs[name]() / mean - 1) < 0.05, f"{name} solves another equation"
    times = best_of(runs)
    found: Row = {"Workload": job.name, "Paths": f"{paths:,}", "First call, s": f"{first:.1f}"}
    found |= {name: f"{1e12 * t / (paths * job.dim * STEPS):.3g}" for name, t in times.items()}
    for name in ("hand-written", "torch loop", "diffrax"):
        ratio = f"{times[name] / times['kolmoverify']:.2g}x" if name in times else "not run"
        found[f"against {name}"] = ratio
    return found


def simulation(device: str, entries: int) -> None:
    body = [
        f"Picoseconds per path, step and coordinate, for Euler with {STEPS} steps, warm. "
        "`kolmoverify` has `compile=True`. The hand-written CUDA kernel is the limit: it uses the "
        "card's approximate logarithm and sine, and fuses multiplies with adds.",
        table([row(job, entries, device) for job in WORKLOADS]),
    ]
    command = f"python studies/gpu.py simulation --device {device} --entries {entries}"
    name = f"benchmarks/device-{arguments.device(device).type}.md"
    write(name, "Simulation on a device", command, body, device)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None,
    device: str = "cuda",
    entries: Annotated[int, typer.Option(help="Paths times dimensions.")] = 2**26,
) -> None:
    commands = {
        "kernels": f"{TESTS} -k compiled_jobs",
        "jobs": f"studies/job_speed.py --device {device}",
        "tests": TESTS,
        "training": f"studies/training_accuracy.py published --device {device}",
        "thesis": f"studies/training_thesis.py rainbow --seeds 1 --device {device}",
    }

    def run(part: str) -> int:
        if part in commands:
            command = [sys.executable, *commands[part].split()]
            return subprocess.run(command, cwd=REPORTS.parent, check=False).returncode
        try:
            simulation(device, entries)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    def work() -> int:
        arguments.device(device)
        logging.basicConfig()
        logging.getLogger("kolmoverify").setLevel("INFO")  # says why a kernel is not used
        chosen = [arguments.choice("PARTS", part, PARTS) for part in parts or PARTS]
        failed = [part for part in chosen if run(part)]
        print(f"Failed: {', '.join(failed)}." if failed else "Every part passed.")
        return exits.CRASH if failed else 0

    exits.run(work)


if __name__ == "__main__":
    typer.run(main)
