"""The rules that name a variant of attention. Each gives a reason, or None without evidence."""

from contextlib import suppress

import numpy as np

from headwise.arrays import Array, lengths, relative, rms
from headwise.errors import HeadwiseError, Setback
from headwise.probing import contrasts, measure, positions
from headwise.probing.findings import COARSEST
from headwise.probing.subject import APART, SMALL, Subject
from headwise.reasons import Cause, Reason

RATIO = 5  # between the sizes on a ray
RAY = float(RATIO) ** np.arange(-6, 6)  # from below a LayerNorm's √ε to past any clipping
ABRUPT = 8 * RATIO**3  # a smooth bend grows at most as the cube of the size
PAIRS = 32  # a sharp head is undecided on few pairs of tokens
STEP = 1 / 32  # of a token: a curve shows in float32, and few steps cross a change of sign


def of_bend(subject: Subject, bend: float) -> Reason | None:
    """Why answers to single tokens are `bend` away from linear."""
    access, X = subject.access, subject.draw(3)
    copies = contrasts.copying(access, X)
    if copies <= bend / APART:
        if cause := _activation(subject, bend):  # weights that grow with the scores bend alike
            return _unnormalised(subject) or cause
        return levelling(subject)
    if copies <= subject.limit:
        return None
    # Copies do not affect a norm or a block, so a cause is given even if these queries fail.
    with suppress(HeadwiseError, Setback):
        if contrasts.shuffling(access, X) > subject.limit:
            return Cause.COUNT_AND_ORDER()
        return _sink(subject, X, copies)
    return Cause.COPIES()


def of_order(subject: Subject, length: int) -> Reason | None:
    """Why the order or the number of tokens matters, in sequences of up to this length."""
    access, X = subject.access, subject.draw(length)
    copies, order = contrasts.copying(access, X), contrasts.shuffling(access, X)
    if order <= subject.limit:
        return _sink(subject, X, copies) if copies > subject.limit else _top_k(subject, X, order)
    if copies > subject.limit:
        return positions.additive(subject, X, copies)
    return positions.relative(subject, X, order)


def of_mixing(subject: Subject) -> Reason | None:
    """Why the rows of a batch affect each other."""
    if contrasts.negating(subject.access, subject.draw(3), slice(-1)) <= subject.limit:
        return Cause.BATCH_AS_SEQUENCE()
    return shared_range(subject)


def shared_range(subject: Subject) -> Reason | None:
    copied, larger = contrasts.neighbours(subject.access, subject.draw(3))
    if larger <= max(ABRUPT * copied, COARSEST * subject.size):
        return None
    return Cause.SHARED_RANGE()


def rounding(subject: Subject) -> Reason | None:
    """Detect rounding: it is as rough on short lines as on long ones, unlike a curve."""
    access, X = subject.access, subject.draw(1, 4) / 4  # short of where a quantiser's range ends
    rough = measure.roughness(access, X, 1, subject.rng)
    bend, size = measure.nonlinearity(access, subject.scale / 4, subject.rng)
    if rough <= max(bend / APART, COARSEST * size, APART * contrasts.change(access, X, X)):
        return None
    return Cause.ROUNDING(share=relative(rough, size))


def clipping(subject: Subject) -> Reason | None:
    return found if (found := levelling(subject)) and found.cause is Cause.CLIPPING else None


def levelling(subject: Subject) -> Reason | None:
    """Tell clipping from normalisation by how answers to growing tokens stop being linear."""
    tokens = subject.draw(1, 2) / min(subject.scale, 1)
    sizes = RAY[[subject.access.domain.contains(size * tokens) for size in RAY]]
    if len(sizes) < 4:
        return None
    answers = contrasts.along_rays(subject.access, tokens, sizes)
    # A residual connection cancels in these, and an answer that has levelled off leaves a constant.
    defects = answers[1:] - RATIO * answers[:-1]
    bend = lengths(defects)
    # So does a ReLU, which grows on one side alone.
    if rms(contrasts.bends(subject.access, 0 * tokens, sizes[-1] * tokens)[:, None]) > bend.max():
        return None
    level = lengths(np.diff(defects, axis=0)) < bend[1:] / RATIO
    level &= bend[1:] > max(subject.limit, bend.max() / ABRUPT)
    abrupt = (bend[1:] > ABRUPT * bend[:-1]) & (bend[1:] > lengths(answers[2:]) / ABRUPT)
    if abrupt.any():
        # The first step of a quantiser is abrupt too, but is far smaller than its range.
        corner = int(abrupt.argmax()) + 1
        whole = bend[corner:][:2].max() > bend[-1] / RATIO**2
        rose = answers[corner].any()  # rounded answers are flat before their first step
        return Cause.CLIPPING() if whole and rose and bend[-1] < 2 * bend[-2] else None
    curved = bend[1:] > 2 * RATIO * bend[:-1]  # rounding grows only as the size does
    scale_free = level[sizes[1:-1] < 1 / APART].any()
    # One curved step may be chance, unless the ray starts on the curve, clear of the noise.
    smooth = (curved[1:] & curved[:-1]).any() or (curved[0] and bend[0] > subject.limit)
    return Cause.NORMALISED() if scale_free or (level[-1] and smooth) else None


def bounded_scores(subject: Subject) -> Reason | None:
    """Detect QK-norm or capped scores, which keep attention soft even on very large tokens."""
    access, (X, Y) = subject.access, np.split(subject.far * subject.draw(2, 2 * PAIRS), 2)
    soft, first = contrasts.softness(access, X), np.array([[1], [0]])
    noise = rms(contrasts.bends(access, X[:, 1:], Y[:, 1:])[:, None])
    if (least := rms(soft) / APART) <= noise:
        return None
    hardens = rms(contrasts.softness(access, X / SMALL) * SMALL - soft) > least
    uniform = rms(contrasts.softness(access, X + Y) - contrasts.softness(access, Y) - soft) < least
    # Kernels such as elu + 1 stay soft too, but give a longer token more weight.
    by_length = rms(contrasts.bends(access, X, first * X / 2)[:, None]) > least / APART + noise
    if hardens or uniform or by_length:
        return None
    curve = np.quantile(contrasts.bends(access, X, STEP * first * Y), 1 / 4)
    if curve > APART * noise:
        return Cause.QK_NORM()
    if STEP**2 * rms(soft) < APART * noise:
        return Cause.BOUNDED_SCORES()
    return Cause.CAPPED_SCORES()


def inner_residual(subject: Subject, length: int) -> Reason | None:
    """Detect a residual connection that starts after the norm, which the access has undone.

    Heads weigh small tokens equally, so any extra effect of the last one is not theirs.
    """
    access, tokens = subject.access, subject.draw(1) / APART
    first, last = contrasts.ends(access, tokens, 2)
    if (extra := rms(last - first)) <= max(rms(first) / APART, 3 * subject.noise):
        return None
    # A head that favours the last position does so less among more tokens.
    far, own = contrasts.ends(access, tokens, access.domain.length(length))
    if rms(own - far - (last - first)) > extra / APART:
        return None
    return Cause.INNER_RESIDUAL()


def _sink(subject: Subject, X: Array, copies: float) -> Reason:
    """Detect a sink: beside large scores it takes all the weight or none, despite any copies."""
    if subject.access.domain.contains(large := subject.far * X):
        growth = relative(rms(subject.access.ask(large[:, -1:])), subject.size)
        if contrasts.copying(subject.access, large) <= copies * min(growth, subject.far) / APART**2:
            return Cause.SINK()
    return Cause.UNNORMALISED()


def _activation(subject: Subject, bend: float) -> Reason | None:
    """Detect an activation: its departure from linearity keeps its share on large tokens."""
    access, size = subject.access, subject.far * subject.scale
    if size > access.domain.largest_scale:
        return None
    near, far = (
        measure.nonlinearity(access, share * size, subject.rng, may_overflow=True)[0]
        for share in (SMALL, 1)
    )
    # Rounding grows with the tokens too.
    least = subject.far * max(bend / APART, 3 * subject.noise)
    if not np.inf > far > max(least, near / np.sqrt(SMALL)):
        return None
    return Cause.ACTIVATION()


def _unnormalised(subject: Subject) -> Reason | None:
    """Detect a missing softmax: each token then adds a term that the others do not change."""
    access, X = subject.access, subject.draw(3)
    both, first, second = (access.ask(X[:, [*pair, 2]]) for pair in ((0, 1), (0, 0), (1, 1)))
    context, defect = rms(first - second), rms(both - (first + second) / 2)
    if context <= subject.limit or defect > min(APART * subject.noise, context / APART**2):
        return None
    X[:, -1] *= -1
    turned = access.ask(X[:, [0, 0, 2]]) - access.ask(X[:, [1, 1, 2]])
    if rms(turned - (first - second)) <= context / APART:
        return None
    return Cause.NO_SOFTMAX()


def _top_k(subject: Subject, X: Array, order: float) -> Reason | None:
    """Detect top-k: on tiny tokens a softmax is a mean, which is linear, and a choice is not."""
    access = subject.access
    if contrasts.repeating(access, X) <= max(subject.limit, APART * order):
        return None
    X, Y = np.split(subject.draw(X.shape[1], 4 * len(X)), 2)  # a choice changes in few rows

    def bend(size: float, length: int = X.shape[1]) -> float:
        return rms(contrasts.bends(access, size * X[:, -length:], size * Y[:, -length:])[:, None])

    # This bend shrinks as the size does, a smooth one as its square, and noise need not at all.
    tiny = SMALL / APART
    whole, least = bend(tiny), max(3 * bend(tiny, 2), APART * tiny * subject.noise)
    if whole <= least or not 3 * whole < bend(SMALL) < 3 * APART * whole:
        return None
    return Cause.TOP_K()
