"""Each fault gets an error that names its cause, early, and never a model."""

import numpy as np
import pytest
import torch
from oracles import Counted, multihead, oracle, weights

from headwise import OracleError, RecoveryError, recover

PARTS = weights(4, 2, 0)
target = oracle(PARTS)


def refused(function, error, message, within=250, **options):
    counted = Counted(function)
    with pytest.raises(error, match=message) as caught:
        recover(counted, 4, rng=0, **options)
    assert counted.queries <= within
    return caught.value


def self_attention(module):
    def run(X):
        x = torch.tensor(X)
        return module(x, x, x)[0]

    return run


def with_weights(weigh):
    """Attention with something else in place of the softmax."""

    def run(X):
        scores = np.einsum("bnd,hde,be->bhn", X, PARTS["W"], X[:, -1])
        return np.einsum("bhn,bnd,hd->b", weigh(scores), X, PARTS["v"])

    return run


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: float(x.sum()), r"returned shape \(\); expected \(12,\).*single sequence"),
        (lambda x: x.mean(axis=0) @ PARTS["v"][0], r"shape \(3,\); expected \(12,\)"),
        (lambda x: x @ PARTS["W"][0] @ x[-1], r"shape \(12, 3, 4\).*batch and not one sequence"),
        (lambda X: target(X)[:-1], r"shape \(11,\); expected \(12,\)"),
        (lambda X: X, r"shape \(12, 3, 4\); expected \(12,\) or \(12, k\).*every position"),
        (lambda X: X[..., 0], r"shape \(3, 1\) for .*expected \(3,\).*every position"),
        (lambda X: None, "NoneType"),
        (lambda X: (X[:, -1], X), "tuple"),
        (lambda X: target(X) > 0, "bool"),
        (lambda X: target(X) * 1j, "complex"),
        (lambda X: ["1"] * len(X), "not an array of real numbers"),
    ],
)
def test_wrong_shapes_and_types(function, message):
    refused(function, OracleError, message, within=15)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout(dropout):
    run = self_attention(multihead(4, 2, dropout=dropout, batch_first=True))
    refused(lambda X: run(X)[:, -1, 0], OracleError, "Dropout")


def test_dropout_beside_a_large_skip():
    run = self_attention(multihead(4, 2, dropout=0.1, batch_first=True))
    refused(lambda X: run(X)[:, -1] + 10 * torch.tensor(X[:, -1]), OracleError, "Dropout")


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3, 7])  # the first have length 3
def test_rows_that_mix(batch_size):
    run = self_attention(multihead(4, 2))
    refused(lambda X: run(X)[:, -1, 0], OracleError, "batch_first", 300, batch_size=batch_size)


def test_rows_that_mix_faintly():
    refused(lambda X: target(X) + 1e-6 * X.mean(), OracleError, "Rows of a batch")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_answers_that_are_not_finite(bad):
    refused(lambda X: np.where(X[:, 0, 0] > 0, bad, target(X)), OracleError, "NaN or infinity")


@pytest.mark.parametrize("after", [0, 300])
def test_an_exception_keeps_its_traceback(after):
    def breaks(X):
        if counted.queries > after:
            raise KeyError("inside")
        return target(X)

    counted = Counted(breaks)
    error = refused(counted, OracleError, r"KeyError\('inside'\)", within=400)
    assert error.__cause__.__traceback__.tb_next.tb_next.tb_next.tb_frame.f_code.co_name == "breaks"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda X: torch.tanh(target(X)), "not linear"),
        (lambda X: target(X).numpy() + 1e-6 * np.sin(X[:, -1, 0]), "not linear"),
        (lambda X: target(X / (X.std(axis=2, keepdims=True) + 1e-3)), "LayerNorm"),
        (lambda X: target(X + np.arange(X.shape[1])[:, None]), "Additive position"),
        (lambda X: X.sum(axis=(1, 2)), "sum to one"),
        (lambda X: target(X[:, :1]), "another position"),
        (with_weights(lambda s: np.maximum(s, 0)), "not an attention layer"),
    ],
)
def test_functions_that_the_probe_knows_from_attention(function, message):
    refused(function, RecoveryError, message, within=600)


@pytest.mark.parametrize(
    "function",
    [
        lambda X: X.max(axis=1) @ PARTS["v"][0],
        with_weights(lambda s: torch.tensor(np.tanh(s)).softmax(-1).numpy()),
        with_weights(lambda s: torch.tensor(s + s**3).softmax(-1).numpy()),
        with_weights(lambda s: torch.tensor(np.abs(s)).softmax(-1).numpy()),
    ],
)
def test_functions_that_only_resemble_attention(function):
    refused(function, RecoveryError, "No model", within=100_000)


def test_rounding_that_hides_every_ordinary_output():
    refused(lambda X: (1e-9 * target(X)).round(decimals=3), RecoveryError, "Rounding far coarser")
