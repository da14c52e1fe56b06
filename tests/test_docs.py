import re
from pathlib import Path

import numpy as np
import pytest
from commands import run
from oracles import oracle, weights

import headwise

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    return {
        page.name: blocks
        for page in PAGES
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
    source = "".join(
        file.read_text(encoding="utf-8") for file in (ROOT / "tests").rglob("test_*.py")
    )
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor, which may be empty, of each relative link and picture."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name if name else page).resolve(), anchor


def anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert {x.name for x in set(others) - {file for file, _ in links(readme)}} == {"index.md"}


def test_the_reference_has_every_public_name():
    shown = re.findall(
        r"^\.\. auto\w+:: (\w+)\b(?!\.)", (ROOT / "docs/python.md").read_text("utf-8"), re.M
    )
    assert sorted(shown) == sorted(headwise.__all__)


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= 20_000


def test_the_architecture_page_names_every_part_of_the_source():
    table = re.findall(r"^\| (`.+?) \|", prose(ROOT / "docs" / "architecture.md"), re.MULTILINE)
    source = (ROOT / "src" / "headwise").iterdir()
    parts = {path.stem for path in source if not path.name.startswith(("__", "py."))}
    assert set(re.findall(r"\w+", " ".join(table))) == parts
