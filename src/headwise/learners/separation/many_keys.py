"""The keys of many heads, each found alone.

For a carrier c, half the difference of the answers to the steps x + c and x − c is

    Σ_h σ(x·k_h + shift_h) · (c v_h)

The vectors c v_h are independent. So the rank counts the heads, and each head's weight is one
linear function of those answers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from headwise.arrays import Array, lengths, norm, svd, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.separation.growth import AT_NOISE
from headwise.learners.separation.lone_keys import Curves
from headwise.learners.separation.patterns import OPPOSED, centring
from headwise.learners.separation.slices import COPIES, Keys

CLEAR = 3  # times the median singular value, which is the noise's
POINTS, SLOPE = 5, 0.1  # at which slopes are compared; and their step, over a usual one
EACH = 12  # steps along the keys for each head, in each of two rounds
TURNED = 3  # heads that a step of the second round turns
SPREAD = 0.8  # of the sharpest head's scores on the steps that read the keys


@dataclass(frozen=True)
class _Carried:
    g: Differences
    carrier: Array

    def __call__(self, x: Array) -> Array:
        return np.asarray((self.g(x + self.carrier) - self.g(x - self.carrier)) / 2)

    def fitting(self, x: Array, base: Array | float = 0) -> Array:
        """Each step from `base`, shortened as far as the domain needs."""
        centres = (self.g.q + base + sign * self.carrier for sign in (1, -1))
        shares = np.minimum(*(self.g.access.domain.room(centre, x) for centre in centres))
        return np.asarray(x * shares[..., None])


class _Heads(NamedTuple):
    keys: Keys  # their parts in the span that was searched
    carried: Array  # each c v_h
    uniform: Array  # what a head with no scores adds, or zeros


def find_many_keys(g: Differences, soft: float, carrier: Array) -> Keys:
    """`soft` is the length of a random step that scores about one."""
    ask = _Carried(g, carrier)
    span, outputs = _spans(ask, soft)
    heads = _along_keys(ask, span, outputs, soft)
    vectors = _read_keys(ask, heads)
    vectors += heads.keys.vectors - vectors @ span.T @ span  # longer steps showed that part better
    found = Keys(vectors, heads.keys.shifts * g.shifted)
    if not heads.uniform.any():
        return found
    shifts = np.append(found.shifts, -np.log(COPIES) * g.shifted)
    return Keys(np.pad(found.vectors, [(0, 1), (0, 0)]), shifts)


def _spans(ask: _Carried, soft: float) -> tuple[Array, Array]:
    """Rows that roughly span the keys, and columns that span the c v_h."""
    answers = ask(steps := ask.fitting(soft / 2 * ask.g.basis))
    left, sizes, right = svd(answers - answers.mean(axis=0))
    gaps = sizes[:-1] / sizes[1:].clip(min=1e-300) * (sizes[:-1] > CLEAR * np.median(sizes))
    H = int(gaps.argmax()) + 1
    return np.linalg.qr(steps.T @ left[:, :H])[0].T, right[:H].T


def _along_keys(ask: _Carried, span: Array, outputs: Array, soft: float) -> _Heads:
    (H, d), rng = span.shape, ask.g.rng
    usual = min(3 * soft * np.sqrt(H / d), np.median(lengths(ask.fitting(9 * soft * span))))

    def drawn(sizes: Array) -> Array:
        return ask.fitting(usual * sizes[:, None] * unit(rng.normal(size=(len(sizes), H))) @ span)

    # The slopes at two points differ by one factor for each head, so eigenvectors give the keys.
    points, moves = drawn(np.ones(POINTS))[:, None] / 2, SLOPE * usual * span
    slopes = (ask(points + moves) - ask(points - moves)) @ outputs
    vectors = np.hstack([*np.linalg.eig(slopes @ np.linalg.pinv(slopes.mean(axis=0)))[1]])
    first = ask(x := drawn(np.geomspace(0.3, 4, EACH * H)))
    curves = Curves(x @ span.T, first @ outputs)
    keys = curves.keys_from(curves.sized(unit((vectors.real + vectors.imag).T)))

    # A step that turns only a few heads can turn them further.
    scores = rng.normal(-keys[:, -1], 2, (len(x), len(keys)))
    scores *= rng.random(scores.shape) < TURNED / H
    more = ask.fitting(scores @ np.linalg.pinv(keys[:, :-1]).T @ span)
    x, answers = np.vstack([x, more]), np.vstack([first, ask(more)])
    keys = Curves(x @ span.T, answers @ outputs).keys_from(keys)
    return _signed(x, answers, Keys(keys[:, :-1] @ span, keys[:, -1]), H)


def _signed(x: Array, answers: Array, keys: Keys, rank: int) -> _Heads:
    """Since σ(s) = 1 − σ(−s), a head with the wrong sign leaves its values in a constant."""
    weights = np.column_stack([expit(x @ keys.vectors.T + keys.shifts), np.ones(len(x))])
    solved = np.linalg.lstsq(weights, answers)[0]
    noise = norm(svd(answers - answers.mean(axis=0))[1][rank:]) or 1e-300
    if (left := norm(answers - weights @ solved)) > AT_NOISE * noise:
        count, misfit = len(keys.shifts), left / noise
        raise Setback(f"{count} heads, found one by one, stay {misfit:.1e} times above the noise")
    wrong = np.linalg.lstsq(solved[:-1].T, -solved[-1])[0] > 0.5
    signs, constant = np.where(wrong, -1, 1), solved[-1] + wrong @ solved[:-1]
    keys = Keys(signs[:, None] * keys.vectors, signs * keys.shifts)
    return _Heads(keys, signs[:, None] * solved[:-1], constant * (norm(constant) > AT_NOISE * left))


def _read_keys(ask: _Carried, heads: _Heads) -> Array:
    """Along every direction, from a base at which no head is far from turning."""
    g, rows = ask.g, ask.g.basis.T
    base = ask.fitting(2 * centring(heads.keys, norm(ask.carrier) / 2, g.findings.precision)) / 2
    steps = np.vstack([rows, -rows[:OPPOSED]])
    wanted = SPREAD * np.sqrt(len(rows)) / lengths(heads.keys.vectors).max()
    size = lengths(ask.fitting(wanted * steps, base)).min()
    weights = (ask(base + size * steps) - heads.uniform) @ np.linalg.pinv(heads.carried)
    forth, back = np.split(logit(weights.clip(1e-6, 1 - 1e-6)), [len(rows)])
    return np.asarray((forth - (forth[:OPPOSED] + back).mean(axis=0) / 2).T @ rows / size)
