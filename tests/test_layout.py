"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import headwise
from headwise.recovery.methods import DEFAULTS

SOURCE = Path(headwise.__file__).parent
LEAVES = {"arguments", "arrays", "errors", "extras", "precision", "progress", "tables"}
# What each folder may import beside the leaves. It names only earlier ones, so there is no cycle.
ALLOWED = {
    "models": set(),
    "oracle": {"models"},
    "adapters": {"models"},
    "probing": {"models", "oracle"},
    "least_squares": {"models", "oracle", "probing"},
    "learners": {"models", "oracle", "probing", "least_squares"},
    "checking": {"models", "oracle", "probing", "least_squares"},
    "recovery": {"models", "oracle", "probing", "learners", "checking"},
    "sweeping": {"models", "oracle", "learners", "recovery"},
    "paper": {"models", "oracle", "probing", "learners", "checking", "recovery", "sweeping"},
    "imitation": set(),
    "auditing": {"models", "oracle", "adapters", "probing", "learners", "recovery", "imitation"},
    "cli": {
        "models",
        "oracle",
        "adapters",
        "learners",
        "checking",
        "recovery",
        "sweeping",
        "paper",
        "auditing",
    },
}


def imports(path):
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def parts_used(path):
    used = {name.split(".")[1] for name in imports(path) if name.startswith("headwise.")}
    return used - {"__version__"}


def test_the_rules_cover_everything_and_allow_no_cycle():
    found = {path.stem for path in SOURCE.iterdir() if not path.name.startswith(("__", "py."))}
    assert found == LEAVES | ALLOWED.keys()
    for place, folder in enumerate(ALLOWED):
        assert ALLOWED[folder] <= set(list(ALLOWED)[:place])


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_it_may(folder):
    assert parts_used(SOURCE / folder) - LEAVES - {folder} <= ALLOWED[folder]


def test_leaves_import_only_leaves():
    # An error holds a Recovery, which `errors` imports for its annotations alone.
    above = {leaf: parts_used(SOURCE / f"{leaf}.py") - LEAVES for leaf in LEAVES}
    assert {leaf: used for leaf, used in above.items() if used} == {"errors": {"recovery"}}


@pytest.mark.parametrize("folder", ["probing", "least_squares", "learners", "checking"])
def test_only_an_access_leads_to_the_oracle(folder):
    banned = ("headwise.oracle.gateway", "headwise.oracle.calls.Caller", "headwise.oracle.workers")
    assert not [name for name in imports(SOURCE / folder) if name.startswith(banned)]


def test_heavy_libraries_stay_in_the_adapters_and_imitation():
    users = {
        file.relative_to(SOURCE).as_posix()
        for file in SOURCE.rglob("*.py")
        if any(name.startswith(("torch", "transformers", "onnx")) for name in imports(file))
    }
    assert {name for name in users if not name.startswith(("adapters/", "imitation/"))} == {
        "models/torch_modules.py"
    }


@pytest.mark.parametrize(
    "path", ["recovery/driver.py", "recovery/run.py", "sweeping", "auditing", "checking"]
)
def test_no_method_is_named_outside_the_table(path):
    names = tuple(f".{type(method).__name__}" for method in DEFAULTS)
    used = [name for name in imports(SOURCE / path) if name.startswith("headwise.learners")]
    assert all(name.startswith("headwise.learners.protocol") for name in used)
    assert not [name for name in imports(SOURCE / path) if name.endswith(names)]
