from decimal import Decimal
from fractions import Fraction
from itertools import count

import numpy as np
import pytest
from mpmath import mp
from oracles import long_twins, mp_oracle, weights

from headwise import RecoveryError, enclose


def shaken(parts, error, seed):
    """Every answer is off by all but the whole of `error`."""
    target, rng = mp_oracle(parts, 100), np.random.default_rng(seed)
    return lambda X: [
        mp.fadd(y, 0.999 * error * rng.choice([-1, 1]), exact=True) for y in target(X)
    ]


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("d", "H"), [(1, 2), (2, 1), (3, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_enclosures_hold_the_truth(d, H, direct, seed):
    parts = weights(d, H, seed)
    box = enclose(shaken(parts, 1e-50, seed), d, heads=H, answer_error=1e-50, direct=direct, rng=0)
    order = [np.abs(parts["W"] - W).max(axis=(1, 2)).argmin() for W in box.model.W]
    errors = np.abs(box.model.W - parts["W"][order]), np.abs(box.model.v - parts["v"][order])
    assert (errors[0] <= box.W_radius).all()
    assert (errors[1] <= box.v_radius).all()
    assert max(error.max() for error in errors) <= box.stability_constant * 1e-50
    if direct:
        assert box.W_radius.max() < 100 * box.stability_constant * 1e-50


@pytest.mark.parametrize("direct", [False, True])
def test_the_stability_constant_is_the_sum_of_the_derivatives(direct):
    target = mp_oracle(weights(2, 2, 0), 100)

    def run(nudged):
        numbers = count()

        def answer(X):
            return [mp.fadd(y, 5e-41 * (next(numbers) == nudged), exact=True) for y in target(X)]

        box = enclose(answer, 2, heads=2, answer_error=1e-40, direct=direct, rng=0)
        return box, np.append(box.model.W, box.model.v)

    box, centre = run(None)
    total = sum(np.abs(run(n)[1] - centre) for n in range(box.queries)) / 5e-41
    assert box.stability_constant == pytest.approx(float(total.max()), rel=1e-3)


def test_no_constant_holds_for_all_models():
    constants = [
        enclose(
            mp_oracle(long_twins(weights(2, 2, 0), apart, 100), 100),
            2,
            heads=2,
            answer_error=1e-95,
            rng=0,
        ).stability_constant
        for apart in (1e-3, 1e-6, 1e-9)
    ]
    assert np.diff(np.log10(constants)) == pytest.approx([9, 9], abs=0.1)


PARTS = weights(3, 2, 0)


@pytest.mark.parametrize(
    ("parts", "heads", "message"),
    [
        (long_twins(PARTS, "1e-8", 100), 2, "the pole gap, .* is too small"),
        (PARTS | {"v": PARTS["v"] * [[1], [1e-30]]}, 2, "the smallest residue, .* is too small"),
        (PARTS, 3, "too small"),
        (PARTS, 1, "assumption is false"),
        (weights(1, 2, 0), 1, "assumption is false"),
        (PARTS | {"query_bias": np.full((2, 3), 1e-9)}, 2, "assumption is false"),
    ],
)
def test_what_stands_in_the_way_is_named(parts, heads, message):
    with pytest.raises(RecoveryError, match=message):
        enclose(mp_oracle(parts, 100), parts["v"].shape[1], heads=heads, answer_error=1e-40, rng=0)


@pytest.mark.parametrize("seed", range(20))
def test_our_own_rounding_of_exact_answers_is_in_the_radius(seed):
    def third_of_the_mean(X):
        return [sum(Fraction(token[0]) for token in x) / 3 / len(x) for x in X.tolist()]

    box = enclose(third_of_the_mean, 1, heads=1, answer_error=Decimal("1e-330"), rng=seed)
    with mp.workdps(400):
        assert abs(box.model.v[0, 0] - mp.mpf(1) / 3) <= box.v_radius[0, 0]


@pytest.mark.parametrize("bad", [0, -1, np.inf, np.nan])
def test_a_bad_bound(bad):
    with pytest.raises(ValueError, match="answer_error"):
        enclose(mp_oracle(PARTS, 30), 3, heads=2, answer_error=bad)
