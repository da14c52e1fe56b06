"""Scores read from opposite steps, against the weights that gave the answers."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import oracle, weights

from headwise.learners.scores.differences import Differences
from headwise.learners.scores.mixtures import find_mixer
from headwise.learners.scores.opposed import Opposed
from headwise.models.matrix import Matrix
from headwise.probing import probe
from headwise.recovery.call import started

D = 96


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise", "error"), [(1e-9, 1e-6), (1e-2, 0.5)])
def test_a_weight_lost_in_the_noise_does_not_spoil_later_readings(noise, error, seed):
    rng = np.random.default_rng(seed)
    parts = weights(D, 2, seed, outputs=D)
    W, v, exact = parts["W"], parts["v"], oracle(parts)

    def noisy(X):
        return exact(X).numpy() + noise * rng.standard_normal((len(X), D))

    basis, last = np.linalg.qr(rng.standard_normal((D, D)))[0], rng.standard_normal((40, D))
    with started("attention", noisy, D, {"rng": 0}) as run:
        access, findings = probe(run.gateway.access, rng)
        findings = replace(findings, offset=np.zeros(D))
        g = Differences(access, findings, v.sum(axis=0), last[0], basis, rng)
        # How far the noise is above the steps' own rounding. A learner measures this with a pilot.
        factor = max(1, noise * D / (findings.precision * np.linalg.norm(v)))
        mixer = find_mixer(g, [Matrix(x) for x in v], basis, basis.T, 4, factor, least=4)
        found = Opposed(mixer, np.arange(2), 1.0).read(len(mixer.rows), last).odd
    scores = mixer.rows.reshape(-1, D) @ W @ last.T
    assert np.linalg.norm(found - scores) < error * np.linalg.norm(scores)
