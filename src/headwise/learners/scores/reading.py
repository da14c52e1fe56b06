"""Every head's W and bias at once, from the scores that a `Mixer` reads."""

import numpy as np

from headwise.arrays import Array, lengths, norm
from headwise.errors import Setback
from headwise.learners.scores.biases import clear_of_biases, fitting, read_along_biases, read_biases
from headwise.learners.scores.effort import budget, goal
from headwise.learners.scores.mixtures import HARD, LOSS, MIXED_SPREAD, PILOT, Mixer, largest_rms
from headwise.learners.scores.tables import BLOCK, OnRank, read_enough
from headwise.models.head import Head
from headwise.models.matrix import Matrix
from headwise.probing.findings import Findings

RANGES = 2.5, 30  # heads within some such factor in size share their queries; less under noise
OVERSAMPLING = 2.5  # this much noise past the goal is cheaper to average than a second class
LOPSIDED = 2  # a last token this much longer than u drowns the scores in its own rounding
FAINT = 30  # the entries of a last token, when W is so small that they must be long
QUIET = 1e-6  # the error in a weight that absolute noise may cause


def constant_key(key: Array, value: Matrix) -> Head:
    """A head with W = 0 and this key as its bias."""
    d = len(key)
    return Head(Matrix(np.zeros((d, 0)), np.zeros((0, d))), key, value)


def read_mixed_scores(mixer: Mixer, heads: list[Head], on_rank: OnRank) -> None:
    """Give each head its W. They come with a rough key at g.q in the place of the bias."""
    strengths = np.array([head.strength for head in heads])
    for chosen in (classes := classes_of(mixer.noise, mixer.g.findings, strengths)):
        queries = budget(len(mixer.dual)) // len(classes)
        found = _read_class(mixer, chosen, strengths[chosen].max(), queries, on_rank)
        for h, head in zip(chosen, found, strict=True):
            heads[h] = head


def classes_of(
    noise: float, findings: Findings, strengths: Array, narrowest: float = RANGES[0]
) -> list[Array]:
    """A head far weaker than another barely moves on its queries, so heads go in classes."""
    widest = np.clip(OVERSAMPLING * goal(findings) / (LOSS * noise), narrowest, RANGES[1])

    def within(factor: float) -> list[Array]:
        left, classes = np.flatnonzero(strengths), []
        while len(left):
            classes.append(left[strengths[left] * factor >= strengths[left].max()])
            left = np.setdiff1d(left, classes[-1])
        return classes

    # Of the ways to make that few classes, the narrowest reads its faintest head best.
    return min(map(within, np.geomspace(1, widest, 30)), key=len)


def _read_class(
    mixer: Mixer, chosen: Array, strength: float, queries: int, on_rank: OnRank
) -> list[Head]:
    (d, k), values = mixer.g.linear.shape, [mixer.values[h] for h in chosen]
    findings, longest = mixer.g.findings, _longest(mixer)
    # Against noise that does not grow with the tokens, u must be long, and so q short.
    floor = findings.floor if findings.noise > 30 * findings.precision else 0
    least = min(floor * np.sqrt(d / k) / (QUIET * min(v.norm for v in values)), longest)
    size, step = _scales(mixer, chosen, strength, least)
    allowed, wanted = size, max(LOPSIDED * np.sqrt(size * step) * (step > LOPSIDED * size), least)
    most = 4 if least else mixer.rows.shape[1]  # the mixer does not foresee absolute noise
    for _ in range(3):  # longer rows show the biases better, which allows longer ones still
        aim = min(wanted, 10 * size, longest)
        if aim < 2 * size or not (cleared := clear_of_biases(mixer, chosen, size, aim, most)):
            break
        mixer, (size, step) = cleared, _scales(cleared, chosen, strength, aim)

    Ws, biases = zip(*_read(mixer, chosen, size, step, queries, on_rank), strict=True)
    # Beside so long a last token, a bias of W's size was all but lost, so it is read alone.
    if step > FAINT * np.sqrt(d) and any(W.width for W in Ws):
        size_alone = fitting(mixer, chosen, min(size * step / np.sqrt(d), longest))[0]
        biases = tuple(read_biases(mixer, chosen, size_alone))
    heads = list(map(Head, Ws, biases, values))
    if min(least, size) > 2 * allowed and longest > 1e3 * size:
        return read_along_biases(mixer, chosen, heads, 2 * allowed, min(least, size))
    return heads


def _longest(mixer: Mixer) -> float:
    """The size of u that leaves about as much of the domain to q."""
    size = mixer.g.access.domain.radius / np.sqrt(2) / lengths(mixer.rows).max()
    if size == np.inf:
        return np.inf
    room = mixer.g.access.domain.room(np.zeros(len(mixer.dual)), 1.4 * size * mixer.rows)
    return float(size * room.min())


def _scales(mixer: Mixer, heads: Array, strength: float, least: float) -> tuple[float, float]:
    """The length of u, as large as the biases allow, and that of q, which suits the W's."""
    g, d = mixer.g, len(mixer.dual)
    # Tokens of equal size would do, but a long u lifts the answers above an offset's rounding.
    wanted = max(16 * np.sqrt(d * norm(g.q) / strength), least)
    size, start = fitting(mixer, heads, min(wanted, _longest(mixer)))
    step = _within_domain(mixer, size, MIXED_SPREAD * np.sqrt(d) * norm(g.q) / (size * strength))
    steps = step * _directions(mixer)[:PILOT]
    spread = largest_rms(mixer.moves(np.arange(len(start)), steps, size, start, heads))
    # The last token's own score, which is only rounding here, must stay moderate too.
    return size, _within_domain(
        mixer, size, min(step * MIXED_SPREAD / max(spread, 1e-9), 30 * size)
    )


def _directions(mixer: Mixer) -> Array:
    """For the last token. A head that attends to itself would saturate on the rows' own."""
    return mixer.g.basis.T


def _within_domain(mixer: Mixer, size: float, step: float) -> float:
    """The step, shortened until every q + u fits in the domain, whichever way q points."""
    domain, u = mixer.g.access.domain, size * mixer.rows.reshape(-1, len(mixer.dual))
    longest, directions = lengths(u).max(), _directions(mixer)
    if longest + step < min(domain.norm, domain.entry):
        return step
    along = np.abs(u @ directions.T).max()
    by_norm = np.sqrt(along**2 + domain.norm**2 - longest**2) - along
    by_entry = (domain.entry - np.abs(u).max()) / np.abs(directions).max()
    return float(min(step, 0.999 * by_norm, 0.999 * by_entry))


def _read(
    mixer: Mixer, heads: Array, size: float, step: float, queries: int, on_rank: OnRank
) -> list[tuple[Matrix, Array]]:
    """Read enough to meet the goal, as far as about so many queries allow."""
    d, steps = len(mixer.dual), step * _directions(mixer)
    table, found = read_enough(
        lambda mixer: _MixedTable(mixer, heads, size, steps), mixer, heads, queries, on_rank
    )
    zero = Matrix(np.zeros((d, 0)), np.zeros((0, d + 1)))
    read = [
        _unscale(x if seen else zero, mixer, size, steps)
        for x, seen in zip(found, table.seen, strict=True)
    ]
    leaked = table.leak * table.seen[:, None] @ mixer.dual.T / size
    return [(W, bias - error) for (W, bias), error in zip(read, leaked, strict=True)]


class _MixedTable:
    """Each head's scores, with a row for each u. Column 0 is at q = 0, and 1 + j at `steps[j]`."""

    def __init__(self, mixer: Mixer, heads: Array, size: float, steps: Array) -> None:
        self._mixer, self._heads, self._size, self._steps = mixer, heads, size, steps
        count, _, d = mixer.rows.shape
        self.columns = d + 1
        self._start = mixer.scores(np.arange(count), np.zeros((1, d)), size)
        if np.abs(self._start[:, :, heads]).max() > 2 * HARD:
            raise Setback("a query bias saturates the tokens chosen")
        self._origin = self._start[:, 0, heads].transpose(1, 0, 2).reshape(len(heads), -1, 1)
        # An error in the values shifts a score alike for u and −u, and would pass for a bias.
        even = (self._start + mixer.scores(np.arange(count), np.zeros((1, d)), -size)) / 2
        self.leak = even[:, 0, heads].transpose(1, 0, 2).reshape(len(heads), -1)[:, :d]
        origin, forth = self._origin[:, :d], self._read(np.arange(d), steps[:BLOCK])
        self.first = np.dstack([origin, forth])
        # Scores are linear in the step, so opposite steps cancel but for the noise.
        back = self._read(np.arange(d), -steps[: max(2, 128 // d)])[:, :, :BLOCK]
        defect = back + forth[:, :, : back.shape[2]] - 2 * origin
        self.noise = self.scatter = np.sqrt(np.mean(defect**2, axis=(1, 2)) / 5)
        self.signal = np.sqrt(np.mean((forth - self.leak[..., None]) ** 2, axis=(1, 2)))
        self.seen = self.signal > 2 * self.noise  # else the head attends uniformly, for all we know

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._read(rows, self._steps[columns - 1])

    def _read(self, rows: Array, steps: Array) -> Array:
        """The first rows' scores. Not their moves, which all carry the noise at q = 0."""
        groups = np.arange(-(-len(rows) // self._mixer.rows.shape[1]))
        moves = self._mixer.moves(groups, steps, self._size, self._start, self._heads)
        return np.asarray(self._origin[:, rows] + moves[:, rows])


def _unscale(scores: Matrix, mixer: Mixer, size: float, steps: Array) -> tuple[Matrix, Array]:
    """W and the bias, from size · u_i·k(q) at q = 0 and then at each of the orthogonal `steps`."""
    first, *rest = scores.factors
    *left, right = mixer.dual @ first / size, *rest
    W = Matrix(*left, (right[:, 1:] - right[:, :1]) @ steps / (steps[0] @ steps[0]))
    return W, Matrix(*left, right[:, :1]).dense()[:, 0]
