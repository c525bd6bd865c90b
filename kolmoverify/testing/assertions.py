"""An audit as an assertion."""

import inspect
import os
import shlex
from typing import Any

from kolmoverify import schemes
from kolmoverify.auditing import Sampler, audit, audit_sampler
from kolmoverify.evidence import Report, Verdict


def assert_holds(subject: Any, *, seed: int = 0, **options: Any) -> Report:
    """Audit a scheme or a sampler, and fail unless the verdict is "holds". Inconclusive fails too.

    The options are those of `kv.audit` or `kv.audit_sampler`. With `sde=` the scheme is audited on
    that equation alone, unless `battery=True`.
    """
    __tracebackhide__ = True
    if isinstance(subject, Sampler):
        report: Report = audit_sampler(subject, seed=seed, **options)
    else:
        defaults: dict[str, Any] = {"notes": False, "battery": options.get("sde") is None}
        report = audit(subject, seed=seed, **defaults | options)
    if report.verdict is not Verdict.HOLDS:
        replay = _replay(subject, seed, options)
        raise AssertionError(
            f"{report.title}: {report.verdict}.\n{report.reason}\nReplay: {replay}"
        )
    return report


def _replay(subject: Any, seed: int, options: dict[str, Any]) -> str:
    is_sampler = isinstance(subject, Sampler)
    declared: Any = subject if is_sampler else schemes.resolve(subject)
    function = declared.start if is_sampler else declared.step
    fits_a_command = all(
        name in ("strong", "weak", "noise") and isinstance(value, int | float | str)
        for name, value in options.items()
    )
    target = None
    if schemes.BUILT_IN.get(declared.name) is declared or ":" in declared.name:
        target = declared.name
    elif getattr(function, "__globals__", {}).get(function.__name__) is subject:
        target = f"{os.path.relpath(inspect.getfile(function))}:{function.__name__}"
    if target and fits_a_command:
        flags = [f"--{name}={value}" for name, value in (options | {"seed": seed}).items()]
        return shlex.join(["kolmoverify", "audit", target, *flags])
    listed = "".join(f", {name}={value!r}" for name, value in options.items())
    checker = "audit_sampler" if is_sampler else "audit"
    return f"print(kv.{checker}({declared.name}, seed={seed}{listed}))"
