"""Scores read from opposite steps, against the weights that gave the answers."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from numpy.linalg import norm
from oracles import oracle, weights

from headwise.learners.scores.differences import Differences
from headwise.learners.scores.mixtures import find_mixer
from headwise.learners.scores.opposed import Opposed
from headwise.models.matrix import Matrix
from headwise.probing import probe
from headwise.recovery.call import started

D = 96


@contextmanager
def noisy_mixer(parts, noise, rng):
    """With some last tokens, and the true scores at them."""
    v, exact = parts["v"], oracle(parts)

    def noisy(X):
        return exact(X).numpy() + noise * rng.standard_normal((len(X), D))

    basis, last = np.linalg.qr(rng.standard_normal((D, D)))[0], rng.standard_normal((40, D))
    with started("attention", noisy, D, {"rng": 0}) as run:
        access, findings = probe(run.gateway.access, rng)
        findings = replace(findings, offset=np.zeros(D))
        g = Differences(access, findings, v.sum(axis=0), last[0], basis, rng)
        # How far the noise is above the steps' own rounding. A learner measures this with a pilot.
        factor = max(1, noise * D / (findings.precision * norm(v)))
        mixer = find_mixer(g, [Matrix(x) for x in v], basis, basis.T, 4, factor, least=4)
        yield mixer, last, mixer.rows.reshape(-1, D) @ parts["W"] @ last.T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise", "error"), [(1e-9, 1e-6), (1e-2, 0.5)])
def test_a_weight_lost_in_the_noise_does_not_spoil_later_readings(noise, error, seed):
    parts = weights(D, 2, seed, outputs=D)
    with noisy_mixer(parts, noise, np.random.default_rng(seed)) as (mixer, last, scores):
        found = Opposed(mixer, np.arange(2), 1.0).read(len(mixer.rows), last).odd
    assert norm(found - scores) < error * norm(scores)


@pytest.mark.parametrize("seed", range(3))
def test_shorter_steps_for_a_sharp_head_add_no_noise_to_a_faint_one(seed):
    parts = weights(D, 2, seed, outputs=D)
    parts["W"] = parts["W"] * np.array([0.1, 5])[:, None, None]
    with noisy_mixer(parts, 1e-6, np.random.default_rng(seed)) as (mixer, last, scores):
        (alone,), (faint, sharp) = (
            Opposed(mixer, np.arange(n), 1.0).read(1, last).odd for n in (1, 2)
        )
    scores = scores[:, : len(alone)]
    assert norm(faint - scores[0]) < 1.5 * norm(alone - scores[0])
    assert norm(sharp - scores[1]) < 1e-2 * norm(scores[1])
