"""Render findings as text, plots, CSV, JSON and HTML. Nothing else in the package draws."""

from kolmoverify.report.files import as_text, write_report
from kolmoverify.report.plots import draw
from kolmoverify.report.publishing import publish
from kolmoverify.report.terminal import print_report

__all__ = ["as_text", "draw", "print_report", "publish", "write_report"]
