"""Print a report as a table. All text goes through `Text`, so none of it is read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kolmoverify.evidence import Report, Role, Verdict

_STYLES = {
    Verdict.HOLDS: "green",
    Verdict.REFUTED: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    None: "",
}


def print_report(report: Report) -> None:
    console = Console()
    table = Table("Statement", "Verdict", "Evidence", box=box.SIMPLE_HEAD, pad_edge=False)
    for finding in report.findings:
        statement = Text(finding.heading, "dim" if finding.role is Role.CONTROL else "")
        table.add_row(
            statement, Text(finding.label, _STYLES[finding.outcome]), Text(finding.reason)
        )
    console.print(Text(report.title, "bold"), table)
    verdict = Text(f"Verdict: {report.verdict}. ", _STYLES[report.verdict])
    console.print(Text.assemble(verdict, report.reason), soft_wrap=True)
