"""The `kolmoverify` command."""

import typer

from kolmoverify.cli import checking, learning, sizing

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in (checking.verify, checking.audit, learning.train, learning.predict, sizing.samples):
    app.command()(command)


@app.callback()
def _overview() -> None:
    """Check numerical theory by experiment.

    Exit status: 0 holds, 1 refuted, 2 wrong call or input, 3 inconclusive, 4 crash.
    """


def main() -> None:
    app(prog_name="kolmoverify")
