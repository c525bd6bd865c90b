"""The command that answers "how many samples?"."""

import math
import re
from decimal import Decimal
from typing import Annotated

from typer import Argument, Option

from kolmoverify import exits
from kolmoverify.errors import InputError


def samples(
    architecture: Annotated[
        str, Argument(help="The widths from input to output, such as 100,200,200,1.")
    ],
    eps: Annotated[float, Option(help="The allowed error in the risk, which is a squared error.")],
    delta: Annotated[float, Option(help="The allowed chance of failure.")] = 0.05,
    R: Annotated[float, Option("--R", help="The bound on weights and biases.")] = 1.0,
    B: Annotated[float, Option("--B", help="The bound on the inputs.")] = 1.0,
    D: Annotated[
        float, Option("--D", help="The bound on the labels, to which outputs are clipped.")
    ] = 1.0,
) -> None:
    """Say how many samples each theorem asks for, for a class of ReLU networks."""

    def work() -> int:
        from kolmoverify import networks

        if not re.fullmatch(r"[(\[]?\s*\d+(\s*[,x-]\s*\d+)+\s*[)\]]?", architecture):
            raise InputError(f"architecture={architecture!r}: list the widths, as in 3,8,1.")
        family = networks.NetworkClass(tuple(map(int, re.findall(r"\d+", architecture))), R, B)
        sizes = networks.sample_sizes(family, eps, delta, D)
        constant = networks.log_lipschitz(family) / math.log(10)
        print(f"{family.size:,} parameters; their Lipschitz constant is 10^{constant:.2f}.")
        print(f"Samples that suffice for error {eps:g} with probability {1 - delta:g}, in")
        for name, size in sizes.items():
            print(f"  {name + ':':46}{Decimal(size):>12{',' if size < 1e9 else '.2e'}}")
        return 0

    exits.run(work)
