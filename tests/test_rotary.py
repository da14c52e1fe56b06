"""Heads with rotary positions."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.special import softmax

from headwise.models.folding import with_norm
from headwise.models.layer import Head, Layer, Matrix
from headwise.models.norms import Norm
from headwise.models.rotary import Rotary


def rotating_head(rng, d=5):
    rotary = Rotary(rng.normal(size=(d + 1, 6)), rng.normal(size=(6, d + 1)), np.array([1, 0.1, 0]))
    return Head.rotating(rotary, Matrix(rng.normal(size=(d, d))))


def by_definition(rotary, distance):
    c, s = np.cos(distance * rotary.angles), np.sin(distance * rotary.angles)
    turn = block_diag(*np.array([[c, -s], [s, c]]).transpose(2, 0, 1))
    return rotary.key @ turn @ rotary.query


def test_weights_follow_the_definition():
    rng = np.random.default_rng(0)
    head, x = rotating_head(rng), rng.normal(0, 0.3, (7, 5))
    ones = np.column_stack([x, np.ones(7)])
    scores = [ones[i] @ by_definition(head.rotary, 6 - i) @ ones[-1] for i in range(7)]
    np.testing.assert_allclose(head.weights(x[None])[0], softmax(scores), rtol=1e-12)
    for distance, plain in (0, head), (9, head.at_distance(9)):
        expected = by_definition(head.rotary, distance)[:-1]
        np.testing.assert_allclose(plain.scoring(), expected, atol=1e-13)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_norm_before_folds_into_the_factors(kind):
    rng = np.random.default_rng(1)
    layer = Layer((rotating_head(rng),), np.zeros((5, 5)), rng.normal(size=5))
    norm = Norm(kind, "before", 0.01, *rng.normal(0, 0.3, (2, 5)))
    X = rng.normal(size=(4, 6, 5))
    np.testing.assert_allclose(with_norm(layer, norm)(X), layer(norm(X)), atol=1e-12)
