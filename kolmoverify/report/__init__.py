"""Render findings as text, plots, CSV, JSON and HTML. Nothing else in the package draws."""

from kolmoverify.report.files import write_report
from kolmoverify.report.plots import draw
from kolmoverify.report.publishing import publish
from kolmoverify.report.terminal import print_report

__all__ = ["draw", "print_report", "publish", "write_report"]
