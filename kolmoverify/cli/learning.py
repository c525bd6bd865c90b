"""The commands that train and use a solution."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kolmoverify import exits
from kolmoverify.cli.checking import Device, Seed
from kolmoverify.cli.loading import load
from kolmoverify.errors import InputError, TrainingError
from kolmoverify.ranks import Ranks, distributed


def train(
    problem: Annotated[
        str,
        Argument(
            help="toy, rainbow, black-scholes-100, capped-put, heat, heston, put, or file.py:name."
        ),
    ],
    out: Annotated[Path, Option(help="The model. Its history and plots go beside it.")] = Path(
        "model.safetensors"
    ),
    seconds: Annotated[float | None, Option(help="Time budget.", show_default="30")] = None,
    steps: Annotated[int | None, Option(help="Training steps, for a repeatable result.")] = None,
    error: Annotated[
        float | None, Option(help="Train until the RMS error is at most this.")
    ] = None,
    dim: Annotated[int | None, Option(help="The dimension of rainbow, capped-put or heat.")] = None,
    scheme: Annotated[
        str | None, Option(help="A built-in name or file.py:name.", show_default="exact, or euler")
    ] = None,
    recipe: Annotated[str, Option(help="default, thesis or thesis-single-level.")] = "default",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing model.")] = False,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Learn u on a box. After Ctrl-C or a kill, the same command resumes."""

    def work() -> int:
        with distributed():
            return train_and_write(Ranks.current())

    def train_and_write(ranks: Ranks) -> int:
        import kolmoverify as kv
        from kolmoverify.learning.record import FINISHED, INTERRUPTED

        checkpoint = out.with_name(f"{out.name}.checkpoint")
        ranks.on_first(lambda: _require_free(out, checkpoint, overwrite))
        chosen = _problem(problem, dim)
        stepping = load(scheme, (kv.Scheme,)) if scheme and ":" in scheme else scheme
        budget: dict[str, Any] = {"seconds": seconds, "steps": steps, "error": error}
        try:
            with _plain_warnings():
                solution = kv.solve(
                    chosen,
                    **budget,
                    seed=seed,
                    scheme=stepping,
                    recipe=recipe,
                    checkpoint=checkpoint,
                    device=device,
                )
        except TrainingError as failure:
            kept = f" The last good state is in {checkpoint}." if checkpoint.exists() else ""
            raise InputError(f"{failure}{kept}") from None
        if ranks.rank:
            return 0
        _write(solution, chosen, out)
        if solution.record.status == INTERRUPTED:
            return exits.INTERRUPTED
        checkpoint.unlink()
        return 0 if solution.record.status == FINISHED else exits.BY_VERDICT["inconclusive"]

    exits.run(work)


def predict(
    model: Annotated[Path, Argument(help="A model that `train` wrote.")],
    points: Annotated[Path, Argument(help="A CSV file with a column for each input.")],
    decimal: Annotated[
        str | None, Option(help="',' or '.', where the file leaves it open.")
    ] = None,
    device: Device = "cpu",
) -> None:
    """Print the points as CSV, with the prediction in a column named u."""

    def work() -> int:
        from kolmoverify import arguments, learning
        from kolmoverify.cli.points import Points

        solution = learning.load(model).to(arguments.device(device))
        mark = decimal and arguments.choice("--decimal", decimal, (",", "."))
        table = Points(points, solution.box.names, mark)
        with _plain_warnings():
            predicted = solution(table.values)
        table.write(sys.stdout, predicted)
        return 0

    exits.run(work)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
    for warning in [] if Ranks.current().rank else caught:
        print(f"Warning: {warning.message}", file=sys.stderr)


def _require_free(out: Path, checkpoint: Path, overwrite: bool) -> None:
    from kolmoverify.learning import load as load_model
    from kolmoverify.learning.record import FINISHED

    unfinished = checkpoint.exists() and out.exists() and load_model(out).record.status != FINISHED
    taken = [path for path in (out, *_beside(out).values()) if path.exists()]
    if out.is_dir() or (taken and not (overwrite or unfinished)):
        raise InputError(f"{taken[0]} exists: choose another --out, or pass --overwrite.")
    exits.require_writable(out.parent)
    if checkpoint.exists():
        print(f"Resuming from {checkpoint}.", file=sys.stderr)


def _problem(target: str, dim: int | None) -> Any:
    from kolmoverify import arguments
    from kolmoverify.problems import BUILT_IN_PDES, Kolmogorov

    make: Callable[..., Any]
    if ":" in target or target.endswith(".py"):
        make = functools.partial(load, target, (Kolmogorov,))
    else:
        make = BUILT_IN_PDES[arguments.choice("PROBLEM", target.lower(), BUILT_IN_PDES)]
    if dim is not None and "dim" not in inspect.signature(make).parameters:
        raise InputError(f"--dim {dim}: the dimension of {target} is fixed, so leave it out.")
    problem = make(**({} if dim is None else {"dim": dim}))
    if not isinstance(problem, Kolmogorov):
        raise InputError(f"{target} is a {type(problem).__name__}: name a kv.Kolmogorov(...).")
    return problem


def _beside(model: Path) -> dict[str, Path]:
    return {
        part: model.with_name(f"{model.stem}-{part}")
        for part in ("history.csv", "error.png", "slices.png")
    }


def _write(solution: Any, problem: Any, out: Path) -> None:
    import pandas

    from kolmoverify.learning.pictures import error_plot, slice_plot
    from kolmoverify.report import draw

    solution.save(out, overwrite=True)
    paths = _beside(out)
    pandas.DataFrame(solution.record.history).to_csv(paths["history.csv"], index=False)
    paths["error.png"].write_bytes(draw(error_plot(solution)))
    paths["slices.png"].write_bytes(draw(slice_plot(solution, problem)))
    print(f"{solution}\nWrote {', '.join(map(str, (out, *paths.values())))}.")
