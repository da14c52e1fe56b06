"""The output error of sharp heads, which random sequences are too few to show.

A head whose scores have a spread of s hesitates between two tokens in about one sequence in s.
There its error is s times as large, so those sequences can hold nearly all of the RMS error.
"""

import numpy as np

from headwise.arrays import Array, dots, lengths, norm, relative, safe_lengths
from headwise.checking.sampling import Sampler, finite_sample
from headwise.checking.verdict import LENGTHS, Check
from headwise.models.head import Head
from headwise.models.layer import Layer

TIES = 16  # queries for each sharp head
SHARP = 16  # below this spread of scores, the check's other sequences hold ties of their own
WIDTH = 3  # two scores that are closer than this share the attention
DENSITY = 2  # of the gap between the two highest scores, at zero: 1.4 / s for 8 normal tokens


def error_at_ties(layer: Layer, sample: Sampler, check: Check, uncertainties: Array) -> float:
    """The ties' part of the relative RMS error on standard normal tokens, by importance sampling.

    The tokens are smaller if the domain requires it.
    """
    domain, rng, errors = check.domain, check.rng, []
    size = min(1.0, domain.largest_scale)
    for head, uncertainty in zip(layer.rounded.heads, uncertainties, strict=True):
        if size * np.hypot(size * head.W.norm, norm(head.bias)) <= SHARP:
            continue
        X = domain.sample(TIES, LENGTHS[-1], size, rng)
        spread = size * lengths(head.keys(X[:, -1]))
        width = np.maximum(WIDTH, uncertainty * spread)  # the true tie may be this far away
        tied = _tied(head, X, width * rng.uniform(-1, 1, TIES))
        finite, found = finite_sample(check.access, sample, domain.project(tied))
        if found:
            chance = np.minimum(DENSITY * width / spread, 1)[finite]
            missed = norm(np.sqrt(chance) * safe_lengths(found.residual))
            errors.append(relative(missed, norm(found.answers)))
    return norm(np.array(errors))


def _tied(head: Head, X: Array, gaps: Array) -> Array:
    """Move each runner-up along the key, until its score is `gaps` above the highest."""
    keys, rows = head.keys(X[:, -1]), np.arange(len(X))
    scores = dots(X, keys[:, None])
    highest = scores.max(axis=1)
    scores[rows, scores.argmax(axis=1)] = -np.inf
    second = scores[:, :-1].argmax(axis=1)  # moving the last token would move the key
    X = X.copy()
    X[rows, second] += keys * ((highest + gaps - scores[rows, second]) / dots(keys, keys))[:, None]
    return X
