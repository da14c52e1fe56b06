import numpy as np
import pytest
from commands import run_json
from oracles import Counted, assert_promises, oracle, weights

from headwise import (
    Attention,
    BudgetExceeded,
    Interpolation,
    OracleError,
    RecoveryError,
    distance,
    recover,
    recover_from_labels,
)
from headwise.checking.labels import check_labels
from headwise.checking.verdict import Check
from headwise.models.attention import unwrap
from headwise.oracle.gateway import Gateway
from headwise.probing.findings import Findings
from headwise.probing.labels import probe_labels


def labels(parts):
    target = oracle(parts)
    return lambda X: target(X) > 0


def normalised(parts):
    size = np.linalg.norm(parts["v"].sum(axis=0))
    return Attention(**parts | {name: parts[name] / size for name in ("v", "skip", "offset")})


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(("dim", "heads"), [(3, 1), (3, 2), (4, 3)])
def test_heads_from_labels(dim, heads, extras):
    parts = weights(dim, heads, 0, extras=extras)
    calls = []
    counted = Counted(lambda X: calls.append(1) or labels(parts)(X))
    result = recover_from_labels(counted, dim, rng=0)
    assert distance(result.model, normalised(parts)) < 1e-9
    assert_promises(result, normalised(parts))
    assert result.queries == counted.queries
    assert len(calls) < result.queries / 50  # bisections run side by side


@pytest.mark.parametrize(("scores", "values"), [(100, 1e-3), (0.01, 1e3)])
def test_any_scale(scores, values):
    parts = weights(3, 2, 1)
    parts |= {"W": scores * parts["W"], "v": values * parts["v"]}
    assert distance(recover_from_labels(labels(parts), 3, rng=0).model, normalised(parts)) < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_values_that_nearly_cancel(seed):
    parts = weights(3, 2, seed)
    parts["v"][1] = 1e-3 * parts["v"][1] - parts["v"][0]
    assert_promises(recover_from_labels(labels(parts), 3, rng=seed), normalised(parts))


@pytest.mark.parametrize("seed", range(3))
def test_a_head_too_faint_for_the_rough_search(seed):
    parts = weights(3, 2, seed)
    parts["v"][0] *= 1e-4
    assert distance(recover_from_labels(labels(parts), 3, rng=seed).model, normalised(parts)) < 1e-6


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("heads", [2, 3])
def test_values_that_sum_to_zero_are_refused(heads, skip):
    parts = weights(3, heads, 0)
    parts["v"] -= parts["v"].mean(axis=0)
    parts["skip"] += skip
    with pytest.raises(RecoveryError, match="sum to zero"):
        recover_from_labels(labels(parts), 3, rng=0)


@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        (lambda X: np.ones(len(X), bool), RecoveryError, "constant"),
        (lambda X: [0] * len(X), RecoveryError, "constant"),
        (lambda X: X[:, -1, 0], OracleError, "booleans, or 0 and 1"),
        (lambda X: X[:, -1] > 0, OracleError, "expected"),
        (lambda X: np.random.default_rng().random(len(X)) < 0.5, OracleError, "differ"),
    ],
)
def test_bad_oracles(target, error, cause):
    with pytest.raises(error, match=cause):
        recover_from_labels(target, 3, rng=0)


def test_the_wrong_entry_point_or_method():
    with pytest.raises(OracleError, match="recover_from_labels"):
        recover(labels(weights(3, 2, 0)), 3)
    with pytest.raises(ValueError, match="from labels"):
        recover_from_labels(labels(weights(3, 2, 0)), 3, method=Interpolation())


def test_limits_hold():
    counted = Counted(labels(weights(3, 2, 0)))
    recover_from_labels(counted, 3, max_norm=8, max_length=3, rng=0)
    assert (counted.largest_norm <= 8, counted.longest) == (True, 3)
    counted.queries = 0
    with pytest.raises(BudgetExceeded):
        recover_from_labels(counted, 3, max_queries=9000, rng=0)
    assert counted.queries <= 9000


@pytest.mark.parametrize(("fault", "passes"), [(1, True), (1 + 1e-3, False), (-1, False)])
def test_the_check_rejects_what_random_labels_would_pass(fault, passes):
    parts, rng = weights(3, 2, 0), np.random.default_rng(0)
    access = Gateway(labels(parts), 3, labels=True).access
    model = Attention(abs(fault) * parts["W"], np.sign(fault) * parts["v"])
    found = probe_labels(access, rng)
    check = Check(access, Findings.of_scalar(found.scale, found.noise, 17), None, rng)
    verdict = check_labels(unwrap(model), check, found, np.zeros(2))
    assert (verdict.objection is None) == passes
    X = rng.standard_normal((1000, 3, 3))
    assert fault < 0 or np.mean((model(X) > 0) == labels(parts)(X).numpy()) > 0.995


def test_the_command_line(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "import headwise\n"
        "hidden = headwise.Attention.random(3, 2, rng=0)\n"
        "def oracle(X): return hidden(X) > 0\n"
    )
    assert run_json(f"recover {script}:oracle --dim 3 --labels --seed 0")["model"]["heads"] == 2
