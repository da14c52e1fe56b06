import hashlib
import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_json
from mpmath import mp
from oracles import DATA, mp_oracle, weights

from headwise import Attention, FormatError, distance, load
from headwise.paper.answers import read_answer_file
from headwise.paper.plan import MARK, read_plan

PARTS = weights(2, 2, 0)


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
    assert result["checked_length"] == 8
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
        (lambda rows: "id,answer,note\n" + lines(rows, "{0},{1},slow;rerun"), "utf-8"),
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


def read(text, encoding="utf-8"):
    """Read three answers, where @ stands for the start of an id."""
    Path("answers").write_bytes(text.replace("@", "q0123abcd-").encode(encoding))
    return read_answer_file(Path("answers"), "q0123abcd", 3)


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n-1234.5\n2",
        "0,5\n-1234,5\n2",
        '"0,5"\n"-1234,5"\n"2"',
        "0.5,\n-1234.5,\n2,",
        ",0.5\n,-1234.5\n,2",
        "'.5\n-1.2345*^3\n2.\n\x1a",
        "0.5\n-1,234.5\n2",
        "0,5\n-1.234,5\n2",
        "@1;0,5\n@2;-1\xa0234,5\n@3;2",
        '@1,0.5\n@2,"-1,234.5"\n@3,2',
        "Results, 2026; run 3\n0,5\n-1234,5\n2",
        "a;b;c\nd;e\nf;g\nh;i\n@1,0.5\n@2,-1234.5\n@3,2",
        "2026 results\nid answer\n@1   0,5\n@2   -1234,5\n@3   2",
        "| id | answer |\n|---|---|\n| @1 | 0.5 |\n| @2 | -1234.5 |\n| @3 | 2 |",
        "0.5, @1\n-1234.5, @2\n2, @3",
        '# a,"b\n@1,0.5\n# @2,7\n@2,-1234.5\n@3,2',
        "id,answer,note\n@1,0.5,slow;rerun\n@2,-1234.5,a|b\n@3,2,a\tb;3",
        "answer,note\n0.5,slow;rerun\n-1234.5,a;b\n2,c;d",
        "note,answer\nslow,0.5\nfast,-1234.5\n,2",
        "answer\tnote\n0,5\n-1234,5\tslow, rerun\n2",
        'id,answer,note\n@1,0.5,"slow,\nrerun"\n@2,-1234.5,5" disk\n@3,2,',
        "id,length,answer,note\n@1,3,0.5\n@2,3,-1234.5,slow\n@3,3,2",
        "id,length,answer\n@1\t3\t0,5\n@2\t3\t-1234,5\n@3\t3\t2",
        '\t"0.5"\n\t"-1234.5"\n\t"2"',
        "id,answer\n0.5\n-1234.5\n2",
        ",answer\n0,0.5\n1,-1234.5\n2,2",
        "answer\n0.5\n\ufeffanswer\n-1234.5\n2\nDone",
        "id,answer\n@1,0.5\nid,answer\n@2,-1234.5\n@3,2\nTotal,-1232",
    ],
)
def test_each_form_gives_the_same_numbers(text):
    assert read(text) == [Decimal("0.5"), Decimal("-1234.5"), 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_one_certain_decimal_comma_settles_the_others(encoding):
    assert read("\ufeff1,234\r\n0,500\r\n7", encoding) == [Decimal("1.234"), Decimal("0.5"), 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2.5\n1,234\n3", "line 2: '1,234' is ambiguous, as line 1 has '2.5'.*decimal point"),
        ('@1,"1,234"\n@2,2.5\n@3,3', "line 1: '1,234' is ambiguous"),
        ("@1;2,5\n@2;0,5\n@3;1.234", "line 3: '1.234' is ambiguous"),
        ("7\n1,234\n-12,345", "line 2: '1,234' is ambiguous.*thousands"),
        ("0,5\n1,2,3\n2,5", "line 2: "),
        ("@1,0.5\n@2;1.5\n@3,2", "line 2: .*same separator.*commas"),
        ("id,answer,note\n@1,0.5,\n@2,1,5,\n@3,2,", "line 3: expected one answer"),
        ("id,length,answer\n@1,3,0.5\n@2,3\n@3,3,2", "line 3: the answer is blank"),
        ('id,answer,note\n@1,0.5,"slow\n@2,1.5,\n@3,2,', "line 2: .*quote left open"),
        ("query id answer seconds\n@1 0.5 9.1\n@2 1.5 9.2\n@3 2 9.3", "line 2: expected one"),
        ("0.5\n#N/A\n2", "line 2: '#N/A' is not a finite number"),
        ("0.5\nfailed\n1.5\n2", "line 2: 'failed' is not a finite number"),
        ("0.5\n1e999\n2", "line 2: .* too large"),
        ("PK\x03\x04\x14\0\0\0", "not a text file"),
    ],
)
def test_doubtful_answers_are_not_guessed(text, message):
    with pytest.raises(FormatError, match=message):
        read(text)


@pytest.mark.parametrize("form", ["{1}", "{0},{1}"])
@pytest.mark.parametrize("options", ["--seed 5", "--seed 0 --t 2"])
def test_answers_to_another_plan(rows, form, options):
    run(f"plan --dim 2 --heads 2 --digits 60 {options} -o other")
    assert "another plan" in solve(lines(answer("other", PARTS), form), 2)["message"]


@pytest.mark.parametrize("parts", [weights(2, 3, 0), weights(2, 2, 0, extras=True)])
def test_a_layer_beyond_the_plan_is_not_called_right(rows, parts):
    data = solve(lines(answer("plan", parts)), 1)
    assert "than planned" in data["message"]
    assert data["queries"] == len(answer("plan", parts))


@pytest.mark.parametrize("remedy", ["--seed 1", "--seed 0 --direct"])
def test_the_advice_for_a_plan_that_loses_too_many_digits_works(remedy):
    parts = weights(3, 2, 0)
    run("plan --dim 3 --heads 2 --seed 0 -o plan")
    refused = solve(lines(answer("plan", parts, digits=15)), 1)
    assert "another --seed, or with --direct" in refused["message"]

    Path("plan").unlink()
    run(f"plan --dim 3 --heads 2 {remedy} -o plan")
    solve(lines(answer("plan", parts, digits=15)))
    assert distance(load("model"), Attention(**parts)) < 1e-4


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


HEADER, *ROWS = (DATA / "plan-v1.csv").read_text().removeprefix(MARK).splitlines()
ABOUT = json.loads(HEADER)


def refusal(header=HEADER, rows=ROWS):
    """Why a plan is refused, when its ids have been made to agree with its header."""
    name = "q" + hashlib.sha256(header.encode()).hexdigest()[:8]
    Path("plan").write_text(MARK + re.sub(r"q\w{8}-", f"{name}-", "\n".join([header, *rows])))
    with pytest.raises(FormatError, match="damaged plan") as caught:
        read_plan(Path("plan"))
    assert len(str(caught.value)) < 300
    return str(caught.value)


@pytest.mark.parametrize("key", ABOUT)
def test_a_missing_or_wrong_key_is_named(key):
    assert repr(key) in refusal(json.dumps({k: v for k, v in ABOUT.items() if k != key}))
    for value in ["x" * 999, -1, -(10**400), np.nan, np.inf, [], {}, [[1], [1, 2]], [[10**400]]]:
        assert repr(key) in refusal(json.dumps(ABOUT | {key: value}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 10**30}, "'heads'"),
        ({"heads": True}, "'heads'"),
        ({"digits": 10**9}, "'digits'"),
        ({"queries": 10**30}, "'queries'"),
        ({"scale": 1e-200}, "'scale'"),
        ({"scale": 1e200}, "'scale'"),
        ({"U": [[1, 1], [1, 1]]}, "'U'"),
        ({"Q": [[1, 0], [0, np.nan]]}, "'Q'"),
        ({"Q": [[1]]}, "shapes"),
        ({"U": [[1, 0], [0, 1]]}, "have been changed"),
        *(
            ({"roles": ABOUT["roles"] | {"witness": [[row, 37, 95, 4], [60, 6, 143, 15]]}}, "roles")
            for row in (999, -1, 37, 25.0, None)
        ),
        ({"roles": ABOUT["roles"] | {"check": []}}, "'roles'"),
    ],
)
def test_values_that_do_not_fit_the_plan(change, message):
    assert message in refusal(json.dumps(ABOUT | change))


@pytest.mark.parametrize("header", ["", "[1]", "[" * 10**5, HEADER[:200]], ids=len)
def test_a_first_line_that_is_no_json_object(header):
    assert "JSON" in refusal(header)


@pytest.mark.parametrize("row", [1, 175])
@pytest.mark.parametrize(
    "cells", ["", ",0", ",-1,1,1", ",1,1,nan", ",1,1,x", ",1,1,1e200", f",{10**30},1,1"]
)
def test_a_damaged_row_is_named(row, cells):
    assert f"row {row} " in refusal(rows=[*ROWS[:row], f"q00000000-{row}{cells}", *ROWS[row + 1 :]])


@pytest.mark.parametrize(
    "options",
    ["--heads 0", "--heads 1 --affine --rank 0", "--heads 1 --t 1e-240", "--heads 1 --t -1e240"],
)
def test_unusual_plans_are_not_called_damaged(options):
    planned = run_json(f"plan --dim 1 {options} --seed 0 -o plan")
    assert read_plan(Path("plan")).count == planned["queries"]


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
