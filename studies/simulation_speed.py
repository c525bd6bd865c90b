"""Euler on four workloads and one order study, beside the fastest peers, in one run."""

import functools
import subprocess
import sys
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import lineax
import torch
import torchsde
import typer
from peers import LIBRARIES, LOOPS, TUNED, TorchsdeModel
from recording import best_of, seconds, table, write
from workloads import GBM, WORKLOADS, Workload

from kolmoverify import problems
from kolmoverify.auditing import Bench, Convergence
from kolmoverify.runtime import Runtime

STEPS, ENTRIES = 256, 2**21
STUDY_STEPS, STUDY_PATHS = [16 * 2**level for level in range(7)], 16_384


def untraceable_euler(sde, t, x, h, noise):
    return x + sde.drift(float(t), x) * h + sde.diffuse(t, x, noise.dW)


def workload_row(job: Workload, device: str) -> dict[str, object]:
    entries = ENTRIES * (1 if device == "cpu" else 16)
    runs = {"kolmoverify": functools.partial(job.simulate, entries // job.dim, STEPS, device)}
    runs["uncompiled"] = functools.partial(
        job.simulate, entries // 8 // job.dim, STEPS, device, scheme=untraceable_euler
    )
    work = {"kolmoverify": entries * STEPS, "uncompiled": entries // 8 * STEPS}
    mean = runs["kolmoverify"]()
    for name, peer in (LIBRARIES | LOOPS | TUNED).items():
        # Each peer runs at the batch size that suits it best, with fewer steps to save time.
        for size in (entries // 64, entries // 16, entries // 4):
            steps = STEPS * (entries // 64) // size
            runs[f"{name}|{size}"] = run = peer(job, size // job.dim, steps, device)
            work[f"{name}|{size}"] = size * steps
            assert abs(run() / mean - 1) < 0.05, f"{name} solves another equation"
    times: dict[str, float] = {}
    for key, elapsed in best_of(runs).items():
        name = key.partition("|")[0]
        times[name] = min(times.get(name, 1e9), 1e9 * elapsed / work[key])

    def ratio(peers: dict[str, object], own: str = "kolmoverify") -> str:
        return f"{min(times[name] for name in peers) / times[own]:.1f}x"

    return (
        {"Workload": job.name}
        | {name: f"{time:.2f}" for name, time in times.items()}
        | {"against libraries": ratio(LIBRARIES), "against loops": ratio(LOOPS)}
        | {
            "against float32 libraries": ratio(TUNED),
            "uncompiled against loops": ratio(LOOPS, "uncompiled"),
        }
    )


def first_call_row(number: int, device: str) -> dict[str, object]:
    row: dict[str, object] = {"Workload": WORKLOADS[number].name}
    for label, entries in (("small job", 2**10), ("large job", ENTRIES)):
        script = (
            "import time, torch, kolmoverify as kv; from workloads import WORKLOADS; kv.simulate;"
            f"job = WORKLOADS[{number}]; x0 = torch.tensor(job.x0).repeat_interleave(job.width);"
            "started = time.perf_counter();"
            f"kv.simulate(job.sde(), x0=x0, T=job.T, steps={STEPS}, paths={entries} // job.dim,"
            f" dtype=job.dtype, device={device!r}).sum().item(); print(time.perf_counter() - "
            "started)"
        )
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
        row[label] = f"{float(printed):.2f}"
    return row


def torchsde_study(device: str) -> list[float]:
    x0 = torch.ones(STUDY_PATHS, 1, dtype=torch.float64, device=device)
    options = {"size": x0.shape, "dtype": x0.dtype, "device": device, "cache_size": None}
    motion = torchsde.BrownianInterval(0.0, 1.0, dt=1 / STUDY_STEPS[-1], **options)
    times, exact = x0.new_tensor([0, 1]), (0.03 + 0.2 * motion(0.0, 1.0)).exp()
    with torch.inference_mode():
        ends = [
            torchsde.sdeint(TorchsdeModel(GBM), x0, times, motion, "euler", dt=1 / n)[-1]
            for n in STUDY_STEPS[::-1]
        ]
    return [float((end - exact).square().mean().sqrt()) for end in ends[::-1]]


@functools.partial(jax.jit, static_argnums=1)
def _diffrax_error(key: jax.Array, steps: int) -> jax.Array:
    motion = diffrax.VirtualBrownianTree(0, 1, 1 / STUDY_STEPS[-1], (STUDY_PATHS,), key)
    noise = diffrax.ControlTerm(lambda t, x, args: lineax.DiagonalLinearOperator(0.2 * x), motion)
    terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, x, args: 0.05 * x), noise)
    end = diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 1 / steps, jnp.ones(STUDY_PATHS)).ys[0]
    return jnp.sqrt(jnp.mean((end - jnp.exp(0.03 + 0.2 * motion.evaluate(0.0, 1.0))) ** 2))


def study_row(device: str) -> dict[str, object]:
    def our_study() -> list[float]:
        bench = Bench(problems.gbm(0.05, 0.2), "euler", Runtime.of(device))
        return Convergence(bench, STUDY_STEPS, 0).add(STUDY_PATHS).strong().errors.value.tolist()

    def diffrax_study() -> list[float]:
        return [float(_diffrax_error(jax.random.key(0), steps)) for steps in STUDY_STEPS]

    runs = {"kolmoverify": our_study, "torchsde": functools.partial(torchsde_study, device)}
    errors = [run()[-1] for run in (*runs.values(), diffrax_study)]
    assert max(errors) < 1.1 * min(errors), errors
    times = best_of(runs) | {"diffrax": seconds(diffrax_study)}
    ratio = min(times["torchsde"], times["diffrax"]) / times["kolmoverify"]
    return {name: f"{time:.3f}" for name, time in times.items()} | {
        "against the faster": f"{ratio:.0f}x"
    }


def main(device: str = "cpu") -> None:
    body = [
        f"## Euler, {STEPS} steps, warm",
        "Nanoseconds per path, step and coordinate. kolmoverify runs through `kv.simulate` with "
        "its defaults, and `uncompiled` is a step that cannot be traced. Each peer has the best of "
        "three batch sizes.",
        table([workload_row(job, device) for job in WORKLOADS]),
        "## First call in a new process",
        f"Seconds after the imports, for paths times d = 1,024 and {ENTRIES:,}.",
        table([first_call_row(number, device) for number in range(len(WORKLOADS))]),
        "## A strong-order study",
        f"Seconds, warm: Euler on GBM, {len(STUDY_STEPS)} step sizes on {STUDY_PATHS:,} shared "
        "paths.",
        table([study_row(device)]),
    ]
    command = f"python studies/simulation_speed.py --device {device}"
    name = f"benchmarks/simulation-{device.partition(':')[0]}.md"
    write(
        name, "Simulation beside the peers", command, body, device, ("jax", "diffrax", "torchsde")
    )


if __name__ == "__main__":
    typer.run(main)
