"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import headwise

SOURCE = Path(headwise.__file__).parent


def imports(folder):
    for file in (SOURCE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("learners", ("headwise.adapters", "headwise.models.attention", "headwise.checking")),
        ("checking", ("headwise.adapters", "headwise.learners")),
        ("models", ("headwise.oracle", "headwise.learners")),
        ("oracle", ("headwise.adapters", "headwise.learners", "headwise.models")),
    ],
)
def test_what_each_part_may_not_import(folder, banned):
    names = list(imports(folder))
    assert names
    assert not [name for name in names if name.startswith((*banned, "torch", "transformers"))]
