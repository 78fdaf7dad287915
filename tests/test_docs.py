import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_python_examples_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_SHIFT_BACKEND", "auto")
    exec(EXAMPLES[example], {})


def test_the_architecture_page_names_functions_that_its_files_have():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| \[.*?\]\(\.\./(.*?)\) \| (.*?) \|", page, re.M)
    assert rows
    for file, names in rows:
        source = (ROOT / file).read_text("utf-8")
        assert set(re.findall(r"\w+", names)) <= set(re.findall(r"\w+", source)), file
