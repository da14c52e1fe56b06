"""The import rules of docs/architecture.md."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import headwise
from headwise.parts import PARTS
from headwise.recovery.methods import DEFAULTS

SOURCE = Path(headwise.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))
LEAVES = {"arguments", "arrays", "errors", "extras", "precision", "progress", "reasons", "tables"}
LEAVES |= {"version"}
CORE = {"models", "oracle", "probing"}
# What each folder may import beside the leaves. It names only earlier ones, so there is no cycle.
ALLOWED = {
    "models": set(),
    "oracle": set(),
    "adapters": {"models"},
    "probing": {"oracle"},
    "least_squares": CORE,
    "imitation": {"models"},
    "learners": CORE | {"least_squares", "imitation"},
    "checking": CORE | {"least_squares"},
    "parts": CORE | {"least_squares", "learners", "checking"},
    "recovery": CORE | {"learners", "checking", "parts"},
    "sweeping": {"models", "oracle", "learners", "recovery"},
    "paper": CORE | {"learners", "checking", "recovery", "sweeping"},
    "auditing": {"models", "oracle", "adapters", "learners", "parts", "recovery", "imitation"},
    "cli": CORE | {"adapters", "learners", "checking", "recovery", "sweeping", "paper", "auditing"},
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
    assert set().union(*(parts_used(SOURCE / f"{leaf}.py") for leaf in LEAVES)) <= LEAVES


def test_no_import_circle_even_for_annotations_or_inside_a_function():
    files = {".".join(x.relative_to(SOURCE.parent).with_suffix("").parts): x for x in FILES}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}

    def modules(file):
        return {name if name in files else name.rpartition(".")[0] for name in imports(file)}

    TopologicalSorter({name: modules(file) for name, file in files.items()}).prepare()


def test_no_two_classes_share_a_name():
    nodes = [node for file in FILES for node in ast.parse(file.read_text(encoding="utf-8")).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_part_is_named_outside_its_table():
    own = tuple(f"{part.__module__}." for part in PARTS)
    users = {x for x in FILES if any(name.startswith(own) for name in imports(x))}
    outside = {x.relative_to(SOURCE).as_posix() for x in users if SOURCE / "parts" not in x.parents}
    # A block alone has entry points of its own, and an audit calls them too.
    assert outside == {"recovery/tasks.py", "auditing/exact.py"}


def test_no_message_is_read_back():
    parsing = re.compile(r"str\((error|setback|reason)\)\.|error\.args|\bin str\(")
    assert [x.name for x in FILES if parsing.search(x.read_text(encoding="utf-8"))] == []


def test_the_tests_mirror_the_source_and_do_not_import_each_other():
    tests = Path(__file__).parent
    assert {x.parent.name for x in tests.glob("*/test_*.py")} <= ALLOWED.keys()
    assert not [name for name in imports(tests) if name.startswith("test_")]


@pytest.mark.parametrize("folder", ["probing", "least_squares", "learners", "checking", "parts"])
def test_only_an_access_leads_to_the_oracle(folder):
    banned = ("headwise.oracle.gateway", "headwise.oracle.calls.Caller", "headwise.oracle.workers")
    assert not [name for name in imports(SOURCE / folder) if name.startswith(banned)]


def test_heavy_libraries_stay_in_the_adapters_imitation_and_the_whole_blocks_learner():
    users = {
        file.relative_to(SOURCE).as_posix()
        for file in SOURCE.rglob("*.py")
        if any(name.startswith(("torch", "transformers", "onnx")) for name in imports(file))
    }
    folders = "adapters/", "imitation/", "learners/network/", "learners/heads/"
    assert {name for name in users if not name.startswith(folders)} == {
        "models/torch_modules.py",
        "least_squares/autograd.py",
        "least_squares/solving.py",
        "parts/block/whole/learning.py",
    }


@pytest.mark.parametrize(
    "path", ["recovery/driver.py", "recovery/call.py", "sweeping", "auditing", "checking"]
)
def test_no_method_is_named_outside_the_table(path):
    names = tuple(f".{type(method).__name__}" for method in DEFAULTS)
    used = [name for name in imports(SOURCE / path) if name.startswith("headwise.learners")]
    assert all(name.startswith("headwise.learners.protocol") for name in used)
    assert not [name for name in imports(SOURCE / path) if name.endswith(names)]
