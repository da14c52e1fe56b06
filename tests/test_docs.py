import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLES[page])
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def test_the_tests_named_in_the_map_of_the_paper_exist():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "paper.md").read_text(encoding="utf-8"))
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").glob("*.py"))
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []
