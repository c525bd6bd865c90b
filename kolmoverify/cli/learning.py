"""The commands that train and use a solution."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kolmoverify import exits
from kolmoverify.cli.checking import Device, Seed
from kolmoverify.cli.loading import load
from kolmoverify.errors import InputError, TrainingError, WriteError
from kolmoverify.ranks import Ranks, distributed

if TYPE_CHECKING:
    from kolmoverify.cli.outputs import Outputs
    from kolmoverify.learning import Solution
    from kolmoverify.problems import Kolmogorov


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
        from kolmoverify.cli.outputs import Outputs

        outputs = Outputs(out, overwrite=overwrite)
        with distributed(), contextlib.ExitStack() as held:
            ranks = Ranks.current()
            ranks.on_first(lambda: held.enter_context(outputs.reserved()))
            chosen = _problem(problem, dim)
            solution = solved(chosen, outputs.checkpoint)
            return 0 if ranks.rank else _write(solution, chosen, outputs)

    def solved(chosen: "Kolmogorov", checkpoint: Path) -> "Solution":
        import kolmoverify as kv

        stepping = load(scheme, (kv.Scheme,)) if scheme and ":" in scheme else scheme
        budget: dict[str, Any] = {"seconds": seconds, "steps": steps, "error": error}
        try:
            with _plain_warnings():
                return kv.solve(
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


def _write(solution: "Solution", problem: "Kolmogorov", outputs: "Outputs") -> int:
    """The model goes first, so that nothing else can cost it. Returns the exit status."""
    from kolmoverify.learning.record import FINISHED, INTERRUPTED

    status = solution.record.status
    model = outputs.write_model(solution)
    if status != INTERRUPTED:
        outputs.checkpoint.unlink(missing_ok=True)
    try:
        companions = outputs.write_companions(solution, problem, model)
    except WriteError as error:
        raise InputError(f"{error} The model itself is whole, in {model}.") from None
    print(f"{solution}\nWrote {', '.join(map(str, (model, *companions)))}.")
    if model != outputs.model:  # a script must not go on to use the other file
        raise InputError(f"another {outputs.model} appeared and is kept: this model is {model}.")
    if status == INTERRUPTED:
        return exits.INTERRUPTED
    return 0 if status == FINISHED else exits.BY_VERDICT["inconclusive"]
