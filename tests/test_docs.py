import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    exec(compile(script.read_text(), script, "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()


def test_ci_runs_the_test_command_of_the_readme():
    command = next(line for line in PAGES[0].read_text().splitlines() if line.endswith("/pytest"))
    assert command in (ROOT / ".ci/run").read_text()
