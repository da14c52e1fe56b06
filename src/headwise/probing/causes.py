"""The rules that name a variant of attention. Each gives a sentence, or None without evidence."""

from contextlib import suppress

import numpy as np

from headwise.arrays import Array, lengths, relative, rms
from headwise.errors import HeadwiseError, Setback
from headwise.probing import contrasts, measure, positions
from headwise.probing.findings import COARSEST
from headwise.probing.subject import APART, SMALL
from headwise.probing.subject import Subject as Subject

RATIO = 5  # between the sizes on a ray
RAY = float(RATIO) ** np.arange(-6, 6)  # from below a LayerNorm's √ε to past any clipping
ABRUPT = 8 * RATIO**3  # a smooth bend grows at most as the cube of the size
PAIRS = 32  # a sharp head is undecided on few pairs of tokens
STEP = 1 / 32  # of a token: a curve shows in float32, and few steps cross a change of sign


def of_bend(subject: Subject, bend: float) -> str | None:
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
            return "The number and the order of the tokens matter too. The cause is unknown."
        return _sink(subject, X, copies)
    return "Copies of one token change the answer too. The cause is unknown."


def of_order(subject: Subject, length: int) -> str | None:
    """Why the order or the number of tokens matters, in sequences of up to this length."""
    access, X = subject.access, subject.draw(length)
    copies, order = contrasts.copying(access, X), contrasts.shuffling(access, X)
    if order <= subject.limit:
        return _sink(subject, X, copies) if copies > subject.limit else _top_k(subject, X, order)
    if copies > subject.limit:
        return positions.additive(subject, X, copies)
    return positions.relative(subject, X, order)


def of_mixing(subject: Subject) -> str | None:
    """Why the rows of a batch affect each other."""
    if contrasts.negating(subject.access, subject.draw(3), slice(-1)) <= subject.limit:
        return (
            "The tokens before the last have no effect, so the batch is probably taken for the "
            "sequence. The input is (batch, n, dim), so nn.MultiheadAttention needs "
            "`batch_first=True`, unless it goes to from_torch alone."
        )
    return shared_range(subject)


def shared_range(subject: Subject) -> str | None:
    copied, larger = contrasts.neighbours(subject.access, subject.draw(3))
    if larger <= max(ABRUPT * copied, COARSEST * subject.size):
        return None
    return (
        "An answer depends on other rows only through the largest of them. Activations that are "
        "quantised with one range for the batch, as in dynamic int8, are the likely cause. "
        "Query the layer without quantisation."
    )


def rounding(subject: Subject) -> str | None:
    """Detect rounding: it is as rough on short lines as on long ones, unlike a curve."""
    access, X = subject.access, subject.draw(1, 4) / 4  # short of where a quantiser's range ends
    rough = measure.roughness(access, X, 1, subject.rng)
    bend, size = measure.nonlinearity(access, subject.scale / 4, subject.rng)
    if rough <= max(bend / APART, COARSEST * size, APART * contrasts.change(access, X, X)):
        return None
    return (
        f"The answers repeat, but move in steps of about {relative(rough, size):.0e} of "
        "their size. Rounding does this, as with int8 or half-precision activations, and it can "
        "hide other causes. Query the layer in float32, without quantisation."
    )


def clipping(subject: Subject) -> str | None:
    return _CLIPPING if levelling(subject) == _CLIPPING else None


def levelling(subject: Subject) -> str | None:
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
        return _CLIPPING if whole and rose and bend[-1] < 2 * bend[-2] else None
    curved = bend[1:] > 2 * RATIO * bend[:-1]  # rounding grows only as the size does
    scale_free = level[sizes[1:-1] < 1 / APART].any()
    # One curved step may be chance, unless the ray starts on the curve, clear of the noise.
    smooth = (curved[1:] & curved[:-1]).any() or (curved[0] and bend[0] > subject.limit)
    return _NORMALISED if scale_free or (level[-1] and smooth) else None


_CLIPPING = (
    "Answers to one token are linear up to a sharp corner, and then level off. Clipping is the "
    "likely cause, as of the projections by `clip_qkv`. Query the layer without it, or set "
    "`max_norm` below the corner."
)
_NORMALISED = (
    "Answers to one token level off smoothly as it grows. A LayerNorm before or after the "
    "attention, or a smooth cap such as tanh, is the likely cause. A norm is recovered only if its "
    "eps is positive and under the root, and one after the attention only from the whole output."
)
_ACTIVATION = (
    "The bend grows with the token, and copies of the token change nothing. A feed-forward "
    "block, a gate or an activation is the likely cause. Query the attention with its norm alone, "
    "or give one pre-norm block to recover_from_block."
)
# After these causes, or none, it is worth looking for a norm or a block.
OF_ONE_TOKEN = None, _CLIPPING, _NORMALISED, _ACTIVATION


def bounded_scores(subject: Subject) -> str | None:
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
    seen = "Attention stays spread out however large the tokens are"
    if curve > APART * noise:
        return f"{seen}, and depends smoothly on their directions. QK-norm is the likely cause."
    if STEP**2 * rms(soft) < APART * noise:
        return f"{seen}. Whether capping or normalising bounds the scores is unknown."
    return (
        f"{seen}, and its weights then take only a few values. A cap on the scores is the likely "
        "cause, from a tanh or from clipped queries and keys."
    )


def inner_residual(subject: Subject, length: int) -> str | None:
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
    return (
        "The normalised last token adds a term of its own, however many tokens there are. A "
        "residual connection that starts after the norm, as in `z + attention(z)` with "
        "`z = norm(x)`, is the likely cause. Query the layer without the norm, as a function of z."
    )


def _sink(subject: Subject, X: Array, copies: float) -> str:
    """Detect a sink: beside large scores it takes all the weight or none, despite any copies."""
    seen = "Copies of one token change the answer, and the order of the tokens does not"
    if subject.access.domain.contains(large := subject.far * X):
        growth = relative(rms(subject.access.ask(large[:, -1:])), subject.size)
        if contrasts.copying(subject.access, large) <= copies * min(growth, subject.far) / APART**2:
            return (
                f"{seen}. The change vanishes on large tokens. An attention sink is the likely "
                "cause: one more term in the softmax, such as a learned logit or `add_zero_attn`."
            )
    return f"{seen}. Weights that do not sum to one are the likely cause."


def _activation(subject: Subject, bend: float) -> str | None:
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
    return _ACTIVATION


def _unnormalised(subject: Subject) -> str | None:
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
    return (
        "Each token adds to the answer whatever the others are. Weights that do not sum to one, "
        "as in ReLU or sigmoid attention, are the likely cause."
    )


def _top_k(subject: Subject, X: Array, order: float) -> str | None:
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
    return (
        "Answers to two tiny tokens are linear, and those to many are not, in whatever order. "
        "Top-k attention, which keeps only the highest scores, is the likely cause."
    )
