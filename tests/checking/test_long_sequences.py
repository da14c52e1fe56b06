"""The check past 8 tokens, and `.error` where one head is sharp."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pytest
from commands import run_json
from harness import plain_attention, random_weights
from oracles import Counted, transformer_weights

from headwise import (
    Attention,
    OracleError,
    Recovery,
    RecoveryError,
    Transformer,
    recover,
    recover_from_labels,
    recover_transformer,
    verify,
)

W, V = random_weights(3, 2, np.random.default_rng(0))
TRUTH, EXACT = Attention(W, V), plain_attention(W, V, float)
NOISE = np.random.default_rng(0)
WAYS = {  # an oracle, and the keywords that choose the way of checking
    "float64": (EXACT, {}),
    "float32": (plain_attention(W, V, np.float32), {}),
    "float16": (plain_attention(W, V, np.float16), {}),
    "noise": (lambda X: EXACT(X) + NOISE.normal(0, 1e-3, len(X)), {}),
    "bounded": (EXACT, {"max_norm": 3}),
}
TASKS = {
    "attention": (recover, EXACT),
    "digits": (recover, TRUTH.oracle(40)),
    "transformer": (recover_transformer, Transformer(**transformer_weights(3, 2, 3))),
    "labels": (recover_from_labels, lambda X: EXACT(X) > 0),
}


def windowed(target, window):
    return lambda X: target(X[:, -window:])


def limited(target, longest, fault="raises"):
    def answer(X):
        if X.shape[1] <= longest or (fault == "batches" and len(X) == 1):
            return target(X)
        return np.full(len(X), np.nan) if fault == "nan" else 1 / 0

    return answer


@pytest.mark.parametrize("window", [16, 128, 255])
@pytest.mark.parametrize("way", WAYS)
def test_a_window_is_refused_with_the_length_that_passes(way, window):
    target, options = windowed(WAYS[way][0], window), WAYS[way][1]
    with pytest.raises(
        RecoveryError, match=f"length {window + 1} .*max_length={window} "
    ) as caught:
        verify(TRUTH, target, rng=0, **options)
    assert not caught.value.partial.verified
    assert verify(TRUTH, target, max_length=window, rng=0, **options).checked_length == window


@pytest.mark.parametrize("way", WAYS)
def test_a_right_model_passes_cheaply(way):
    target, options = WAYS[way]
    short = verify(TRUTH, target, check_length=8, rng=0, **options)
    long = verify(TRUTH, counted := Counted(target), rng=0, **options)
    assert (short.checked_length, long.checked_length, counted.longest) == (8, 256, 256)
    assert long.queries - short.queries <= 36
    assert long.tokens - short.tokens < 6000
    assert counted.largest_norm <= options.get("max_norm", np.inf)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_finds_a_window_and_does_not_learn_again(task):
    learn, target = TASKS[task]
    with pytest.raises(RecoveryError, match=r"length 17 .*max_length=16 ") as caught:
        learn(windowed(target, 16), 3, rng=0)
    whole = learn(target, 3, rng=0)
    assert whole.checked_length == 256
    assert caught.value.partial.queries_by_stage["learn"] == whole.queries_by_stage["learn"]


@pytest.mark.parametrize("task", ["transformer", "labels"])
def test_other_tasks_find_the_last_window_and_survive_a_limit(task):
    learn, target = TASKS[task]
    with pytest.raises(RecoveryError, match="max_length=255 "):
        learn(windowed(target, 255), 3, rng=0)
    assert learn(limited(target, 20), 3, rng=0).checked_length == 20


@pytest.mark.parametrize(
    "target",
    [
        lambda X: EXACT(X[:, (X.shape[1] - 1) // 64 * 64 :]),
        lambda X: EXACT(np.hstack([X[:, :4], X[:, 4:][:, -60:]])),
        lambda X: plain_attention(W * max(np.log2(X.shape[1]) / 6, 1), V, float)(X),
        lambda X: EXACT(X[:, -64:]) + 1e6,
    ],
    ids=["chunks", "first tokens kept", "scores scaled by the length", "under an offset"],
)
def test_other_rules_that_start_at_a_length(target):
    with pytest.raises(RecoveryError, match="max_length=64 "):
        recover(target, 3, rng=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rounding_that_grows_with_the_length_passes(dtype):
    def running_sums(X):
        scores = np.einsum("bnd,hde,be->bhn", X, W, X[:, -1])
        weights = np.exp(scores - scores.max(axis=2, keepdims=True)).astype(dtype)
        top = np.cumsum(weights * (X @ V.T).mT.astype(dtype), axis=2)[..., -1]
        return (top / np.cumsum(weights, axis=2)[..., -1]).sum(axis=1)

    for seed in range(3):
        assert verify(TRUTH, running_sums, rng=seed).checked_length == 256


@pytest.mark.parametrize("fault", ["raises", "nan", "batches"])
@pytest.mark.parametrize("longest", [9, 100])
def test_an_oracle_that_fails_on_long_sequences_still_succeeds(fault, longest, tmp_path):
    target, options = limited(EXACT, longest, fault), {"checkpoint": tmp_path / "run", "rng": 0}
    least = 0.85 * longest if fault == "batches" else longest
    assert least <= recover(target, 3, **options).checked_length <= longest
    with ThreadPoolExecutor(2) as pool:
        assert least <= recover(target, 3, executor=pool, **options).checked_length <= longest


def test_a_window_below_the_oracles_limit_is_found():
    with pytest.raises(RecoveryError, match="max_length=40 "):
        verify(TRUTH, limited(windowed(EXACT, 40), 50), rng=0)


def test_an_oracle_that_breaks_for_good_is_not_taken_for_a_short_one():
    counted = Counted(lambda X: EXACT(X) if counted.longest < 50 else 1 / 0)
    with pytest.raises(OracleError, match="ZeroDivisionError"):
        verify(TRUTH, counted, rng=0)


def test_check_length():
    assert verify(TRUTH, EXACT, check_length=5, rng=0).checked_length == 5
    assert verify(TRUTH, windowed(EXACT, 300), rng=0).checked_length == 256
    with pytest.raises(RecoveryError, match="max_length=300 "):
        verify(TRUTH, windowed(EXACT, 300), check_length=1000, rng=0)
    for bad, error in [(2, ValueError), (16.0, TypeError)]:
        with pytest.raises(error, match="check_length"):
            recover(lambda X: 1 / 0, 3, check_length=bad)


def test_the_length_is_shown_and_is_optional(tmp_path, monkeypatch):
    result = verify(TRUTH, EXACT, max_length=40, rng=0)
    assert "up to 40 tokens" in repr(result)
    assert "up to 40 tokens" in result._repr_html_()
    assert Recovery(*(getattr(result, item.name) for item in fields(result)[:10])).verified

    monkeypatch.chdir(tmp_path)
    TRUTH.save("hidden.safetensors")
    assert run_json("recover hidden.safetensors --seed 0")["checked_length"] == 256


@pytest.mark.parametrize(("dtype", "seed"), [("float64", 0), ("float32", 0), ("float32", 3)])
def test_the_error_covers_a_sharp_head(dtype, seed):
    W, v = random_weights(8, 4, rng := np.random.default_rng(seed))
    W[0] *= 1000
    W, v = W.astype(dtype), v.astype(dtype)
    result = recover(plain_attention(W, v, dtype), 8, rng=seed)
    truth = plain_attention(W, v, float)(X := rng.standard_normal((20_000, 8, 8)))
    error = np.linalg.norm(result.model(X) - truth) / np.linalg.norm(truth)
    assert result.error / 30 < error < 4 * result.error
    assert result.checked_length == 256


@pytest.mark.parametrize("fault", ["raises", "nan"])
@pytest.mark.parametrize("past", [20, 50, 200])
def test_one_passing_failure_does_not_end_the_check(fault, past):
    def failing_once(target):
        first = iter([limited(target, 0, fault)])
        return lambda X: (next(first, target) if X.shape[1] > past else target)(X)

    assert recover(failing_once(EXACT), 3, rng=0).checked_length == 256
    with pytest.raises(RecoveryError, match="from length 129 on"):
        recover(failing_once(windowed(EXACT, 128)), 3, rng=0)
