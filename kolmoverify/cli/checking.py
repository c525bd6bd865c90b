"""The commands that reach a verdict. Heavy imports wait until one runs."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kolmoverify import exits
from kolmoverify.cli.loading import load
from kolmoverify.errors import InputError

Seed = Annotated[int, Option(help="Fixes every random number.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Folder = Annotated[
    Path | None, Option(help="Folder for the report.", show_default="under reports/")
]


def verify(
    claims: Annotated[
        list[str] | None, Argument(help="Claims or studies.", show_default="all")
    ] = None,
    list_them: Annotated[bool, Option("--list", help="Only list the claims.")] = False,
    seed: Seed = 0,
    out: Folder = None,
) -> None:
    """Check the claims of Berner's thesis and of the slides by Berner, Grohs and Jentzen."""

    def work() -> int:
        from kolmoverify.report import publish
        from kolmoverify.studies import catalogue

        if not list_them:
            return publish(
                lambda: catalogue.verify(claims or (), seed=seed), out or Path("reports", "verify")
            )
        for name, study in catalogue.STUDIES.items():
            print(name, *(f"  {claim.name:34}{claim.source}" for claim in study.claims), sep="\n")
        return 0

    exits.run(work)


def audit(
    target: Annotated[
        str,
        Argument(help="A built-in name, file.py:name, module:name, or as in torchsde:milstein."),
    ],
    strong: Annotated[float | None, Option(help="Claim this strong order.")] = None,
    weak: Annotated[float | None, Option(help="Claim this weak order.")] = None,
    noise: Annotated[
        str | None, Option(help="additive, scalar, diagonal, commutative or general.")
    ] = None,
    sde: Annotated[
        list[str] | None, Option(help="Add a kv.SDE or kv.Problem, as file.py:name.")
    ] = None,
    seconds: Annotated[
        float | None,
        Option(
            help="How long it may go on trying to decide.", show_default="a fixed amount of work"
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    out: Folder = None,
) -> None:
    """Check a scheme's claimed orders, or a Brownian sampler's law, and say what is wrong."""

    def work() -> int:
        import kolmoverify as kv
        from kolmoverify.report import publish

        subject = _subject(target)
        claims: dict[str, Any] = {"strong": strong, "weak": weak, "noise": noise}
        folder = out or Path(
            "reports", "audit-" + re.sub(r"\W+", "-", Path(target).name.replace(".py", ""))
        )
        if not isinstance(subject, kv.Sampler):
            own = [load(each, (kv.SDE, kv.Problem)) for each in sde or []]
            return publish(
                lambda: kv.audit(
                    subject, seed=seed, sde=own, seconds=seconds, device=device, **claims
                ),
                folder,
            )
        if sde or seconds is not None or any(claims.values()):
            raise InputError(
                f"{target} is a sampler: leave out --strong, --weak, --noise, --sde and --seconds."
            )
        return publish(lambda: kv.audit_sampler(subject, seed=seed), folder)

    exits.run(work)


def _subject(target: str) -> Any:
    from kolmoverify import adapters, auditing, schemes

    library, _, name = target.partition(":")
    if library in adapters.LIBRARIES:
        return adapters.adapter(library, name)
    if name or target.endswith(".py"):
        return load(target, (schemes.Scheme, auditing.Sampler))
    return schemes.resolve(target)
