"""Every head's scores from `Opposed` readings, with or without rotary positions."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, lengths, orthonormal
from headwise.errors import LateSetback
from headwise.learners.protocol import Problem
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.effort import budget
from headwise.learners.scores.mixtures import (
    OVERLAP,
    PILOT,
    RANGE,
    SIZES,
    Mixer,
    fewest_tokens,
    find_mixer,
)
from headwise.learners.scores.opposed import Opposed
from headwise.learners.scores.reading import classes_of, constant_key
from headwise.learners.scores.rotations import read_rotations
from headwise.learners.scores.tables import BLOCK, read_enough
from headwise.models.head import Head
from headwise.models.matrix import Matrix
from headwise.models.rotary import Rotary

NEGATED = BLOCK // 2  # the most last tokens that are also sent negated, to show the query bias
ROOM = 0.7  # of the domain's radius, for a step
OPPOSED_SPREAD = 1.0  # of the strongest head's scores. The noise here does not grow with the steps.
NARROWEST = 4  # the range of sizes that a class of heads takes, however loud the noise
HALVING = 2.7  # the gain in noise from half as many tokens, which costs as much as a second class
EACH = 45  # queries of fine answers that learning aims to keep to, for each dimension
FEWEST = 9_300  # readings, of two queries each, that may be spent in any case
FAINTEST = 1e3  # the longest step, in soft ones
LEAK = 1e-7  # of the strongest head's scores, below which a head's may be only an echo of them
FEWEST_ROWS = 64  # since rotations are found from rows to spare


def read_opposed_scores(
    g: Differences,
    values: list[Matrix],
    last: Array,
    soft: float,
    problem: Problem,
    leak: float = 0,
) -> list[Head]:
    """The heads that have these values.

    The rows of `last` span the last tokens, at which a random step of length `soft` scores about
    one. `leak` is the values' relative error, if that is known to be larger than rounding.
    """
    d = last.shape[1]
    more = max(0, min(FEWEST_ROWS, 3 * d) // d - 1, int(2 * max(v.width for v in values) > d))
    basis = np.vstack([g.basis, *(orthonormal(d, d, g.rng) for _ in range(more))])
    most = max(1, g.access.domain.length(2 * len(basis)) // 2) if g.findings.rotary else len(basis)
    last = np.vstack([-last[:NEGATED], last])

    def mixer_for(noise_factor: float, least: float) -> Mixer:
        mixer = find_mixer(g, values, basis, basis.T, min(most, SIZES[0]), noise_factor, least)
        if not mixer:
            raise LateSetback(OVERLAP)
        return mixer

    # The mixer foresees only the steps' own rounding, so a pilot measures how much more there is.
    reader = _sized(
        mixer := mixer_for(1, 0), np.arange(len(values)), OPPOSED_SPREAD * soft / 2, soft
    )
    pilot = _OpposedTable(reader, last, PILOT)
    strong = pilot.signal >= pilot.signal.max() / RANGE
    gained = max(1, min(OPPOSED_SPREAD / (pilot.signal.max() or 1), _widest(mixer)) / reader.size)
    ratio = np.max(pilot.noise[strong] / pilot.signal[strong].clip(min=1e-300)) / gained
    noise_factor = float(np.clip(ratio / mixer.noise, 1, 1e3))
    strengths = np.maximum(pilot.signal, max(OPPOSED_SPREAD / _widest(mixer), 1e-100))
    # Errors in the values leak the other heads' scores into those of a uniform head.
    strengths[pilot.signal < min(10 * pilot.noise.max(), max(leak, LEAK) * pilot.signal.max())] = 0
    classes = classes_of(noise_factor * mixer.noise, g.findings, strengths, NARROWEST)

    def reader_for(chosen: Array) -> Opposed:
        return _sized(mixer, chosen, OPPOSED_SPREAD / max(pilot.signal[chosen].max(), 1e-100), soft)

    if len(classes) > 1:  # a sharp head is often read no better than those that its steps slight
        both = _OpposedTable(reader_for(joined := np.concatenate(classes[:2])), last, PILOT)
        sharp, faint = np.split(both.noise / both.signal.clip(min=1e-300), [len(classes[0])])
        if both.seen.all() and faint.max() < HALVING * sharp.max():
            classes[:2] = [joined]

    left = (EACH * d - g.access.ledger.by_stage["learn"]) // 2
    readings = (budget(d) if g.findings.coarse else max(FEWEST, left)) // len(classes)
    mixer, heads = mixer_for(noise_factor, fewest_tokens(values, readings)), dict[int, Head]()
    for chosen in classes:
        found = _read_class(reader_for(chosen), last, readings, problem)
        heads |= dict(zip(chosen, found, strict=True))
    return [heads.get(h) or _uniform(v) for h, v in enumerate(values)]


def _uniform(v: Matrix) -> Head:
    return constant_key(np.zeros(v.shape[0]), v)


def _widest(mixer: Mixer) -> float:
    return float(ROOM * mixer.g.access.domain.radius / lengths(mixer.rows).max())


def _sized(mixer: Mixer, heads: Array, size: float, soft: float) -> Opposed:
    return Opposed(mixer, heads, min(size, _widest(mixer), FAINTEST * soft))


def _read_class(reader: Opposed, last: Array, queries: int, problem: Problem) -> list[Head]:
    def table_from(mixer: Mixer) -> _OpposedTable:
        return _OpposedTable(replace(reader, mixer=mixer), last)

    on_rank, longest = problem.claims.require_rank_with_bias, problem.longest
    table, matrices = read_enough(table_from, reader.mixer, reader.heads, queries, on_rank)
    values, d = [reader.mixer.values[h] for h in reader.heads], last.shape[1]
    to_tokens = np.linalg.pinv(reader.mixer.rows.reshape(-1, d))
    to_last = np.linalg.pinv(np.column_stack([last, np.ones(len(last))]), rcond=1e-9).T
    if reader.mixer.g.findings.rotary:
        found = read_rotations(
            table.reader, last, matrices, table.noise, to_tokens, to_last, longest
        )
        heads = list[Head](map(Rotary.head, found, values))
    else:
        heads = [_plain(x, to_tokens, to_last, v) for x, v in zip(matrices, values, strict=True)]
    return [x if seen else _uniform(x.v) for x, seen in zip(heads, table.seen, strict=True)]


def _plain(scores: Matrix, to_tokens: Array, to_last: Array, v: Matrix) -> Head:
    first, *rest = scores.times(to_last).factors
    *left, right = to_tokens @ first, *rest
    return Head(Matrix(*left, right[:, :-1]), Matrix(*left, right[:, -1:]).dense()[:, 0], v)


class _OpposedTable:
    """Each head's scores, with a row for each u and a column for each last token."""

    def __init__(self, reader: Opposed, last: Array, most: float = np.inf) -> None:
        self.reader, self._last, self.columns = reader, last, len(last)
        groups = int(min(len(reader.mixer.rows), most))
        self.first, even = reader.read(groups, last[:BLOCK])
        # Scores are linear in the step, so a shorter one differs only by the noise.
        again = replace(reader, size=0.9 * reader.size).read(min(groups, 8), last[:BLOCK]).odd
        self.scatter = np.sqrt(np.mean((again - self.first[:, : again.shape[1]]) ** 2, (1, 2)) / 2)
        # The scores at q and at −q sum to the same bias for every q, but for errors in the values.
        sums = np.add(*np.split(self.first, 2, axis=2))
        self.noise = np.maximum(self.scatter, np.sqrt(sums.var(axis=2, ddof=1).mean(axis=1) / 2))
        self.signal = np.sqrt(np.mean(self.first**2, axis=(1, 2)))
        # An error in the values also scales a row's scores, by about as much as it shifts them.
        shifts = even.mean(axis=2).reshape(len(even), groups, -1).std(axis=1).mean(axis=1)
        self.noise = np.maximum(self.noise, shifts * self.signal)
        self.seen = self.signal > 2 * self.noise

    def entries(self, rows: Array, columns: Array) -> Array:
        groups = -(-len(rows) // self.reader.mixer.rows.shape[1])
        return np.asarray(self.reader.read(groups, self._last[columns]).odd[:, rows])
