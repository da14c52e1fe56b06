import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_json
from mpmath import mp
from precise_reference import mp_oracle
from reference import weights

from headwise import Attention, distance, load

PARTS = weights(2, 2, 0)
DATA = Path(__file__).parent / "data"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(plan, parts, digits=50):
    """As another program would: the plan's decimals are read at high precision."""
    target, rows = mp_oracle(parts, digits + 10), []
    with mp.workdps(digits + 10):
        for line in Path(plan).read_text().splitlines()[2:]:
            label, length, *numbers = line.split(",")
            x = np.array([mp.mpf(number) for number in numbers]).reshape(int(length), -1)
            rows.append((label, mp.nstr(target(x[None])[0], digits)))
    return rows


@pytest.fixture(scope="module")
def stored_rows():
    return answer(DATA / "plan-v1.csv", PARTS)


@pytest.fixture
def rows(stored_rows):
    """The answers to the stored plan of format 1, which every release must still solve."""
    shutil.copy(DATA / "plan-v1.csv", "plan")
    return list(stored_rows)


def solve(text, status=0, encoding="utf-8"):
    Path("answers").write_bytes(text.encode(encoding))
    return run_json("solve plan answers -o model", status)


def lines(rows, form="{1}", end="\n"):
    return "".join(form.format(*row) + end for row in rows)


@pytest.mark.parametrize(
    ("options", "parts", "learn"),
    [
        ("--dim 3 --heads 2", weights(3, 2, 1), 69),
        ("--dim 3 --max-heads 4 --direct --t 0.3", weights(3, 2, 1), 141),
        ("--dim 3 --max-heads 1", weights(3, 0, 1), 35),
        ("--dim 3 --heads 2 --affine", weights(3, 2, 1, extras=True), 99),
        ("--dim 4 --heads 1 --rank 1", weights(4, 1, 1) | {"W": np.ones((1, 4, 4)) / 4}, 27),
    ],
)
def test_plan_then_solve(options, parts, learn):
    planned = run_json(f"plan {options} --digits 60 --seed 0 -o plan")
    result = solve(lines(answer("plan", parts)))
    assert result["queries"] == planned["queries"] == sum(result["queries_by_stage"].values())
    assert result["queries_by_stage"]["learn"] == learn
    assert distance(load("model"), Attention(**parts)) < 1e-35


@pytest.mark.parametrize(
    ("save", "encoding"),
    [
        (lambda rows: lines(rows, end="\r\n"), "utf-8-sig"),
        (lambda rows: lines(rows, end="\r"), "utf-8"),
        (lambda rows: lines(rows, "{0}\t{1}"), "utf-16"),
        (lambda rows: lines(rows).replace(".", ","), "utf-8"),
        (
            lambda rows: "Résultats;\n;\nid;valeur\n" + lines(rows, "{0};{1}").replace(".", ","),
            "cp1252",
        ),
        (lambda rows: "id,answer\n" + lines(rows[::-1], '"{0}","{1}"', "\n,\n\n"), "utf-8"),
        (lambda rows: "id,length,answer,note\n" + lines(rows, "{0},3,{1},ok"), "utf-8"),
        (
            lambda rows: "answer\n" + lines(rows, "  {1} ").replace("e", "D").replace("-", "−"),
            "utf-8",
        ),
        (lambda rows: lines(rows, "{0} {1}"), "utf-8"),
    ],
)
def test_answers_as_people_save_them(rows, save, encoding):
    solve(save(rows), encoding=encoding)
    assert distance(load("model"), Attention(**PARTS)) < 1e-35


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda rows: "", "lacks"),
        (lambda rows: lines(rows, "[{1}]"), "the last has '["),
        (lambda rows: lines(rows[:-2]), "lacks 2 of"),
        (lambda rows: lines(rows[:4] + rows[5:], "{0},{1}"), "-5."),
        (lambda rows: lines(rows + rows[:1]), "a surplus answer"),
        (lambda rows: lines(rows + rows[2:3], "{0},{1}"), "answered on line 3 too"),
        (lambda rows: lines(rows[:1], "{0},{1}") + lines(rows[1:]), "line 2: either every"),
        (lambda rows: lines([*rows[:6], ("", "nan"), *rows[7:]]), "line 7: 'nan' is not a finite"),
        (lambda rows: lines([*rows[:6], ("", "1.2.3"), *rows[7:]]), "line 7: '1.2.3'"),
        (lambda rows: lines(rows, "{0},{1}").replace(".", ","), "line 1: expected one answer"),
        (lambda rows: lines(rows[1:] + rows[:1]), "out of order"),
    ],
)
def test_bad_answers_get_the_line_and_the_cause(rows, save, message):
    assert message in solve(save(rows), 2)["message"]
    assert not Path("model").exists()


@pytest.mark.parametrize("form", ["{1}", "{0},{1}"])
@pytest.mark.parametrize("options", ["--seed 5", "--seed 0 --t 2"])
def test_answers_to_another_plan(rows, form, options):
    run(f"plan --dim 2 --heads 2 --digits 60 {options} -o other")
    assert "another plan" in solve(lines(answer("other", PARTS), form), 2)["message"]


@pytest.mark.parametrize("parts", [weights(2, 3, 0), weights(2, 2, 0, extras=True)])
def test_a_layer_beyond_the_plan_is_not_called_right(rows, parts):
    assert "than planned" in solve(lines(answer("plan", parts)), 1)["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: text.rindex("\nq")], "damaged plan"),
        (lambda text: text[:-12] + "\n", "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "Upgrade"),
        (lambda text: text[1:], "not a plan"),
    ],
)
def test_bad_plans(rows, change, message):
    Path("plan").write_text(change(Path("plan").read_text()))
    assert message in solve(lines(rows), 2)["message"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dim 3 -o new", "one of --heads"),
        ("--dim 3 --heads 2 -o plan", "exists"),
        ("--dim 3 --heads 2 --t 0 -o new", "not be zero"),
        ("--dim 128 --heads 8 -o new", "limit"),
    ],
)
def test_bad_options(rows, options, message):
    assert message in run(f"plan {options}", 2).stderr
