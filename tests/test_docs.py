import re
from pathlib import Path

import numpy as np
import pytest
from commands import run
from reference import oracle, weights

ROOT = Path(__file__).parent.parent


def examples(language):
    return {
        page.name: blocks
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        if (blocks := re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    }


EXAMPLES, COMMANDS = examples("python"), examples("sh")


@pytest.mark.parametrize("page", sorted(EXAMPLES))
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLES[page])
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def my_oracle(plan, answers):
    target, rows = oracle(weights(3, 2, 0)), Path(plan).read_text().splitlines()[2:]
    sequences = [np.array(row.split(",")[2:], float).reshape(1, -1, 3) for row in rows]
    Path(answers).write_text("".join(f"{target(X).item()}\n" for X in sequences))


@pytest.mark.parametrize("page", sorted(COMMANDS))
def test_commands_succeed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in EXAMPLES.get(page, []):
        if name := re.match(r"# (\w+\.py)\n", code):  # the page has the reader save this one
            Path(name[1]).write_text(code, encoding="utf-8")
    for line in "".join(COMMANDS[page]).splitlines():
        program, _, arguments = line.partition(" ")
        if program == "headwise":
            run(arguments)
        elif program == "my-oracle":
            my_oracle(*arguments.split(" > "))
        else:  # .ci/run makes these installs
            assert line.startswith("python3 -m venv .venv && .venv/bin/pip install ")


def test_the_tests_named_in_the_map_of_the_paper_exist():
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "paper.md").read_text(encoding="utf-8"))
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").glob("*.py"))
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []
