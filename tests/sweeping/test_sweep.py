import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import torch
from commands import read
from harness import plain_attention
from oracles import Counted, oracle

from headwise import (
    Attention,
    Fit,
    HeadwiseError,
    Interpolation,
    Isolation,
    RecoveryError,
    sweep,
    sweeping,
    verify,
)
from headwise.sweeping.kinds import KINDS
from headwise.sweeping.layers import Population
from headwise.sweeping.oracles import oracle_of
from headwise.sweeping.precisions import precision_of

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # Dask's, as workers die
SMALL = {"sizes": "2x1", "trials": 2}
X = np.random.default_rng(0).standard_normal((50, 4, 3))


def timeless(found):
    return [replace(row, seconds=0) for row in found.rows]


def hidden(dim, heads, trial, seed=0):
    rng = np.random.default_rng([seed, dim, heads, trial]).spawn(1)[0]
    return Attention.random(dim, heads, rng=rng)


def answers(precision, kind="random", tokens=X, outputs=1):
    """The sweep's answers, and those of torch to the same weights."""
    level, rng = precision_of(precision), np.random.default_rng(0)
    layer = Population(kind, 3, 2, outputs).draw(rng, level.dtype)
    parts = {
        name: np.array(getattr(layer, name)) for name in ("W", "v", "query_bias", "skip", "offset")
    }
    return oracle_of(layer, kind, level, rng)(tokens), oracle(parts)(tokens).numpy()


def idle(problem):
    raise ValueError("no idea")


IDLE = f"ValueError: no idea (in idle, line {idle.__code__.co_firstlineno + 1})"


def test_every_method_meets_the_same_layers_and_every_query_is_counted():
    seen, counts = {}, []

    def spy(name):
        def learn(problem):
            seen.setdefault(name, []).append((ask := Counted(problem.ask))(X))
            counts.append(ask.queries)
            return Isolation().learn(problem) if name == "a" else idle(problem)

        return learn

    found = sweep({"a": spy("a"), "b": spy("b")}, sizes=[(3, 2)], trials=2, rng=7)
    truths = [hidden(3, 2, trial, 7) for trial in range(2)]
    for name in "ab":
        assert np.allclose(seen[name], [plain_attention(x.W, x.v, float)(X) for x in truths])
    good, bad = found.rows[:2]
    assert (good.method, good.dim, good.heads, good.seed, good.trial) == ("a", 3, 2, 7, 0)
    assert good.success
    assert good.error < 10 * good.uncertainty < 1e-12
    assert good.tokens > good.queries > good.learning_queries > counts[0]
    assert (bad.success, bad.error, bad.failure) == (False, None, IDLE)
    assert bad.queries > bad.learning_queries == counts[1] == len(X)


def test_a_row_does_not_depend_on_the_rest_of_the_sweep():
    wide = sweep("fit,isolation", sizes="2x2,2x1", precisions="float32,noise 1e-9", trials=2)
    alone = sweep("isolation", precisions="noise 1e-9", **SMALL)
    assert len(wide.rows) == 16
    assert set(timeless(alone)) < set(timeless(wide))
    other = sweep("isolation", precisions="noise 1e-9", rng=np.random.default_rng(1), **SMALL)
    assert other.rows[0].error != alone.rows[0].error


def test_errors_are_measured_against_the_truth_and_success_needs_the_check():
    truth = hidden(2, 1, 0)

    def run(model, **options):
        (row,) = sweep(lambda _: model, sizes=(2, 1), trials=1, **options).rows
        return row

    near = Attention(truth.W, 1.001 * truth.v)
    assert run(near).success
    rejected = run(near, max_error=1e-4)
    assert (rejected.success, rejected.verified) == (False, False)
    assert rejected.error == pytest.approx(1e-3)
    assert rejected.distance == pytest.approx(1e-3 * np.abs(truth.v).max())
    assert not run(near, tol=1e-4).verified
    strict = run(near, tol=0.01, max_error=1e-4)
    assert (strict.success, strict.verified, strict.broken_promise) == (False, True, False)
    assert run(Attention.random(2, 2, rng=0)).error == np.inf
    for part in {"skip": np.full(2, 0.002)}, {"offset": 0.002}:
        row = run(Attention(truth.W, truth.v, **part), tol=0.1, max_error=1e-4, max_norm=5)
        assert (row.success, row.verified, row.error) == (False, True, 0)


def test_a_result_that_understates_its_error_is_marked(monkeypatch):
    def overconfident(run):
        result = find(run)
        return replace(result, uncertainty=result.uncertainty / 1e6)

    find = sweeping.trials.TASKS["attention"]
    monkeypatch.setitem(sweeping.trials.TASKS, "attention", overconfident)
    found = sweep("isolation", precisions="float32", **SMALL)
    assert [row.broken_promise for row in found.rows] == [True, True]
    assert "further off than its result promised in 2" in str(found)


def test_every_way_to_fail_is_a_row():
    methods = {
        "TypeError": lambda problem: None,
        "SystemExit": lambda problem: sys.exit(0),
        "BudgetExceeded": lambda problem: problem.ask(np.ones((2000, 2, 2))),
        "RecoveryError": lambda problem: problem.ask(np.full((1, 2, 2), 100)),
        "Unsuitable": "separation",
    }
    found = sweep(methods, sizes="2x1", trials=1, max_queries=1000, max_norm=10)
    assert [row.failure.partition(":")[0] for row in found.rows] == list(methods)
    assert not any(row.success for row in found.rows)


def test_a_fault_names_the_learners_last_line_and_not_a_librarys():
    def helper():
        return np.linalg.inv(np.zeros((2, 2)))

    methods = {"deep": lambda _: helper(), "wrong": lambda _: hidden(2, 1, 5)}
    deep, wrong = sweep(methods, sizes="2x1", trials=1).rows
    line = helper.__code__.co_firstlineno + 1
    assert deep.failure == f"LinAlgError: Singular matrix (in helper, line {line})"
    assert "off by" in wrong.failure
    assert "(in " not in wrong.failure


def test_an_odd_exception_is_a_row_too():
    class Mute(Exception):
        def __str__(self):
            return self.missing

    def raising(error):
        def learn(problem):
            raise error

        return learn

    methods = {
        "no message": raising(Mute()),
        "a bare model": raising(RecoveryError("stuck", hidden(2, 1, 0))),
        "another problem's model": lambda _: verify(hidden(3, 1, 0), hidden(3, 1, 1), rng=0),
    }
    rows = sweep(methods, sizes="2x1", trials=1).rows
    assert [row.failure.partition(":")[0] for row in rows] == ["Mute", *["RecoveryError"] * 2]
    assert [row.error for row in rows] == [None] * 3


def test_a_function_goes_by_its_own_name_and_a_repeated_method_runs_once():
    def forgetful(problem): ...

    rows = sweep([forgetful, forgetful, None, "Auto"], sizes="2x1", trials=1).rows
    assert [row.method for row in rows] == ["forgetful", "auto"]
    assert rows[0].failure.startswith("TypeError: forgetful.learn must return")


def test_the_summary_shows_a_rare_fault_beside_the_rejections():
    def flaky(problem):
        return idle(problem) if problem.dim == 4 else hidden(problem.dim, 1, 5)

    *_, rejections, fault = str(sweep(flaky, sizes="2x1,3x1,4x1", trials=1)).splitlines()
    assert rejections.startswith("flaky failed in 2 of 3 runs like this: RecoveryError: No model")
    assert fault == f"flaky failed in 1 of 3 runs like this: {IDLE}"


def test_the_head_count_can_be_kept_back_and_outputs_can_be_vectors():
    told = []
    for tell in True, False:
        sweep(lambda x: told.append((x.heads, x.outputs)), tell_heads=tell, outputs=3, **SMALL)
    assert told == [(1, 3), (1, 3), (None, 3), (None, 3)]
    assert sweep("separation", sizes="8x2", outputs=8, trials=1).rows[0].success


def test_the_papers_method_asks_the_papers_count():
    (row,) = sweep(Interpolation, sizes="3×2", precisions=60, trials=1).rows
    assert (row.method, row.precision, row.learning_queries) == ("Interpolation", "60 digits", 69)
    assert row.error < 1e-40


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_answers_as_its_weights_say(kind, outputs):
    limit = float(kind.split()[-1]) if kind.startswith("clips") else np.inf
    ours, _ = answers("float64", kind, 6 * X, outputs)
    _, theirs = answers("float64", kind, (6 * X).clip(-limit, limit), outputs)
    assert np.abs(ours - theirs).max() < 1e-11 * np.abs(theirs).max()


def test_only_the_naive_softmax_overflows():
    with np.errstate(all="ignore"):
        finite = {x for x in KINDS if np.isfinite(answers("float64", x, 1e3 * X)[0]).all()}
    assert set(KINDS) - finite == {"naive exp"}


def test_each_precision_is_what_its_name_says():
    for name, dtype in ("half", torch.float16), ("bf16", torch.bfloat16):
        ours, exact = answers(name)
        assert np.array_equal(ours, torch.tensor(exact).to(dtype).double())
    ours, exact = answers("3 decimals")
    assert np.array_equal(ours, exact.round(3))
    assert 0.007 < np.std(np.subtract(*answers("noise=1e-2"))) < 0.013
    ours, exact = answers(np.float32)
    assert ours.dtype == np.float32
    assert np.allclose(ours, exact, atol=1e-5)
    assert np.array_equal(answers("binary64")[0], answers("90digits")[0].astype(float))


def test_names_are_read_as_people_type_them():
    found = sweep(
        idle,
        sizes=" 3X2, 3 x 2,",
        precisions=[torch.float32, np.dtype("f4"), "FP32"],
        kinds="W2=-W1, w2=2*w1,rank-1,naive_exp,all-times-1e-4,all times 1e4",
        trials=1,
    )
    assert {(row.dim, row.heads, row.precision) for row in found.rows} == {(3, 2, "float32")}
    kinds = ["W2 = −W1", "W2 = 2·W1", "rank 1", "naive exp", "all times 1e-4", "all times 1e4"]
    assert [row.kind for row in found.rows] == kinds


def test_all_is_the_kinds_that_a_size_has_room_for():
    rows = sweep(idle, sizes="3x2,2x1,2x0", kinds="all", trials=1, max_queries=0).rows
    two, one, none = ({row.kind for row in rows if row.heads == heads} for heads in (2, 1, 0))
    assert (two, none) == (set(KINDS), {"random"})
    assert one & {"W = 0", "equal values", "values sum to zero"} == {"W = 0"}


class Tuned:
    def __init__(self, rate): ...
    def learn(self, problem): ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "isolate"}, "not among the built-in methods: auto, interpolation"),
        ({"methods": []}, "methods is empty"),
        ({"methods": [Interpolation(), Interpolation(direct=True)]}, "pass a dict"),
        ({"methods": [Tuned]}, "give an instance"),
        ({"methods": [3]}, "has no `learn"),
        ({"sizes": "3,2"}, "such as 8x4"),
        ({"sizes": [(3, 2, 1)]}, "such as 8x4"),
        ({"sizes": "2x1,0x2"}, "dim must be at least 1"),
        ({"sizes": "16000x1000"}, "the limit is 32 GB"),
        ({"precisions": "float8"}, "is not a precision"),
        ({"precisions": "noise -1"}, "is not a precision"),
        ({"precisions": "0 digits"}, "digits must be at least 1"),
        ({"kinds": "hard"}, "Choose from: all, random, W = 0"),
        ({"kinds": "equal values", "sizes": "3x1"}, "no layer of the kind 'equal values' has"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"max_error": -1}, "max_error must be finite"),
        ({"tol": "1"}, "tol must be a number"),
        ({"max_norm": 0}, "max_norm must be positive"),
        ({"max_queries": 1e4}, "max_queries must be an integer"),
        ({"max_queries": [100, -1]}, "max_queries must be at least 0"),
        ({"max_seconds": 0}, "max_seconds must be above 0"),
        ({"ranks": 4}, "the rank is above the dimension"),
        ({"forms": "deep"}, "Choose from: bare, norm, rotary, block"),
        ({"forms": "rotary"}, "a rank of at least 2"),
        ({"forms": "norm", "kinds": "rank 1"}, "a hard kind needs the form 'bare'"),
        ({"forms": "block", "sizes": "8x2", "outputs": 1}, "as many outputs as dimensions"),
        ({"forms": "block", "sizes": "8x2", "precisions": 60}, "answers in floats"),
        ({"forms": "norm", "precisions": "binary64"}, "answers in floats"),
        ({"layers": Attention.random(2, 1), "sizes": "2x1"}, "takes the place of sizes"),
        ({"layers": torch.nn.MultiheadAttention(4, 2)}, "read_weights"),
        ({"layers": lambda rng: 3}, "is a int, not a model"),
        ({"layers": "no such file"}, "no such file"),
        ({"resume": True}, "needs the `path`"),
        ({"rng": -1}, "rng must be at least 0"),
        ({"executor": 4}, "executor must be"),
        ({"path": "no/such/folder.csv"}, "No such file"),
        ({"path": "."}, "Is a folder"),
    ],
)
def test_a_bad_argument_is_named_before_the_first_run(options, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        sweep(progress=(done := []).append, **options)
    assert not done


def test_an_executor_gives_the_same_rows(executor):
    methods = {"ours": Fit(), "closure": lambda problem: Isolation().learn(problem)}
    methods["faulty"] = lambda problem: 1 / 0
    here, there = (sweep(methods, executor=x, **SMALL) for x in (None, executor))
    assert timeless(there) == timeless(here)
    assert [row.success for row in there.rows] == [True, True, False] * 2


def test_a_learner_that_cannot_travel_needs_threads(client):
    def locked(problem, lock=threading.Lock()):  # noqa: B008
        return Isolation().learn(problem)

    with pytest.raises(TypeError, match="The method locked cannot be sent to a worker"):
        sweep(locked, executor=client, **SMALL)
    with ThreadPoolExecutor(2) as pool:
        assert all(row.success for row in sweep(locked, executor=pool, **SMALL).rows)
    with pytest.raises(HeadwiseError, match="The executor failed"):
        sweep(locked, executor=pool, **SMALL)


def test_finished_rows_are_on_disk_as_it_goes_and_outlive_an_interrupt(tmp_path, monkeypatch):
    def interrupted(problem):
        on_disk.append(len(read(path)))
        raise KeyboardInterrupt

    path, on_disk = tmp_path / "runs.csv", []
    for pause in 1e12, 0:
        path.write_text("")
        monkeypatch.setattr(sweeping, "PAUSE", pause)
        with pytest.raises(KeyboardInterrupt) as caught:
            sweep(["isolation", idle, interrupted], path=path, **SMALL)
        assert [row.method for row in caught.value.partial.rows] == ["isolation", "idle"]
        assert [row["success"] for row in read(path)] == ["True", "False"]
    assert on_disk == [1, 2]


def test_progress_is_a_bar_or_a_callback(capsys):
    found = sweep(idle, progress=(done := []).append, **SMALL)
    assert tuple(done) == pickle.loads(pickle.dumps(found)).rows
    assert not capsys.readouterr().err
    sweep(idle, progress=True, **SMALL)
    assert "2 of 2 runs" in capsys.readouterr().err


def test_a_users_names_stay_text(tmp_path):
    names = ["=1+1", "_hidden", r"$\oops$", "<b>[red]", "two\nlines\x1b[2J"]
    found = sweep(dict.fromkeys(names, idle), sizes="2x1", trials=1)
    shown = [*names[:4], r"two\nlines\x1b[2J"]
    found.save(tmp_path / "runs.csv")
    assert [row["method"] for row in read(tmp_path / "runs.csv")] == ["'=1+1", *shown[1:]]
    assert all(f"{name} failed in 1 of 1 runs like this: {IDLE}" in str(found) for name in shown)
    assert "<b>" not in found._repr_html_()
    (figure := found.plot()).savefig(BytesIO())
    assert [text.get_text() for text in figure.legends[0].get_texts()][:5] == shown


def test_the_plot_and_the_summary_show_the_rows():
    found = sweep(["isolation", idle], sizes="2x1,3x2", trials=1)
    success, queries = found.plot().axes
    assert [list(line.get_ydata()) for line in success.lines] == [[1, 1], [0, 0]]
    assert list(queries.lines[0].get_ydata()) == [row.queries for row in found.rows[::2]]
    assert np.isnan(queries.lines[2].get_ydata()).all()
    levels = [[segment[0, 1] for segment in lines.get_segments()] for lines in queries.collections]
    assert levels == [[6, 24], [15, 69]]
    cells = str(found).splitlines()[1].split()
    assert cells[:5] == ["random", "2x1", "float64", "isolation", "1/1"]
    assert cells[5] == "21%–100%"  # Wilson's lower end is n / (n + 1.96²)
    assert cells[8:10] == [f"{found.rows[0].queries:,}", f"{found.rows[0].learning_queries:,}"]
    assert np.allclose(
        success.collections[1].get_segments()[0][:, 1], [0, 1.96**2 / 4.8416], 0, 1e-4
    )


def test_a_learners_own_kind_of_error_is_a_row():
    class Mine(RecoveryError):
        def __init__(self):
            self.partial = None

        def __str__(self):
            return "my own words"

    def learn(problem):
        raise Mine

    assert sweep(learn, sizes="3x2", trials=1).rows[0].failure == "Mine: my own words"
