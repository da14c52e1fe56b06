"""The rules that name a variant of attention. Each gives a sentence, or None without evidence."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, lengths, relative, rms
from headwise.oracle.access import Access
from headwise.probing import contrasts, measure
from headwise.probing.findings import COARSEST, LARGE

ROWS = 6
APART = 10  # the size of an effect on so few rows is known to a factor of about 3, either way
SMALL = 1 / 32  # of the scale: scores shrink 32 times or more, and the values stay above the noise
RATIO = 5  # between the sizes on a ray
RAY = float(RATIO) ** np.arange(-6, 6)  # from below a LayerNorm's √ε to past any clipping
ABRUPT = 8 * RATIO**3  # a smooth bend grows at most as the cube of the size
PAIRS = 32  # a sharp head is undecided on few pairs of tokens
STEP = 1 / 32  # of a token: a curve shows in float32, and few steps cross a change of sign


@dataclass(frozen=True)
class Subject:
    """An oracle that is about to be refused."""

    access: Access
    scale: float  # entries of this size give scores of order one
    size: float  # how far answers vary at that scale
    noise: float  # in those answers
    limit: float  # a larger change in them is not noise
    rng: np.random.Generator

    def draw(self, length: int, rows: int = ROWS) -> Array:
        return self.access.domain.sample(rows, length, self.scale, self.rng)

    @property
    def far(self) -> float:
        """The factor that makes drawn tokens dwarf every bias."""
        return LARGE / min(self.scale, 1)


def of_bend(subject: Subject, bend: float) -> str | None:
    """Why answers to single tokens are `bend` away from linear."""
    access, X = subject.access, subject.draw(3)
    copies = contrasts.copying(access, X)
    if copies <= bend / APART:
        return _activation(subject, bend) or levelling(subject)
    if copies <= subject.limit:
        return None
    if contrasts.reversing(access, X) > subject.limit:
        return "The number and the order of the tokens matter too. The cause is unknown."
    return _sink(subject, X, copies)


def of_order(subject: Subject, length: int) -> str | None:
    """Why the order or the number of tokens matters, in sequences of up to this length."""
    access, X = subject.access, subject.draw(length)
    copies, order = contrasts.copying(access, X), contrasts.reversing(access, X)
    if order <= subject.limit:
        return _sink(subject, X, copies) if copies > subject.limit else _top_k(subject, X, order)
    if copies > subject.limit:
        return _additive_positions(subject, X, copies)
    return _ignored_tokens(subject, X, order) or _relative_positions(subject, X, order)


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
    """Rounding is as rough on short lines as on long ones, unlike a curve or a corner."""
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
        whole = bend[int(abrupt.argmax()) + 1 :][:2].max() > bend[-1] / RATIO**2
        return _CLIPPING if whole and bend[-1] < 2 * bend[-2] else None
    curved = bend[1:] > 2 * RATIO * bend[:-1]  # rounding grows only as the size does
    scale_free = level[sizes[1:-1] < 1 / APART].any()
    return _NORMALISED if scale_free or (level[-1] and (curved[1:] & curved[:-1]).any()) else None


_CLIPPING = (
    "Answers to one token are linear up to a sharp corner, and then level off. Clipping is the "
    "likely cause, as of the projections by `clip_qkv`. Query the layer without it, or set "
    "`max_norm` below the corner."
)
_NORMALISED = (
    "Answers to one token level off smoothly as it grows. A LayerNorm before or after the "
    "attention, or a smooth cap such as tanh, is the likely cause. Query the attention alone."
)


def bounded_scores(subject: Subject) -> str | None:
    """On very large tokens a head attends to one alone, unless its scores are bounded or zero."""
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
    seen = "Attention stays soft however large the tokens are"
    if curve > APART * noise:
        return f"{seen}, and depends smoothly on their directions. QK-norm is the likely cause."
    if STEP**2 * rms(soft) < APART * noise:
        return f"{seen}. Whether capping or normalising bounds the scores is unknown."
    return (
        f"{seen}, and its weights then take only a few values. A cap on the scores is the likely "
        "cause: soft-capping with tanh, or clipped queries and keys."
    )


def _sink(subject: Subject, X: Array, copies: float) -> str:
    """Beside large scores a sink takes all the weight or none, however many copies there are."""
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
    """An activation's bend keeps its share of the answer on large tokens."""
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
    return (
        "The bend grows with the token, and copies of the token change nothing. A feed-forward "
        "block, a gate or an activation is the likely cause. Query the attention alone."
    )


def _top_k(subject: Subject, X: Array, order: float) -> str | None:
    """On small tokens a softmax is uniform at any temperature, but a choice of tokens remains."""
    moved = contrasts.repeating(subject.access, X)
    if moved <= max(subject.limit, APART * order):
        return None
    small = contrasts.repeating(subject.access, SMALL * X)
    if small <= max(SMALL * moved / 3, APART * subject.noise):
        return None
    return (
        "The number of tokens matters even where their scores are nearly equal, and their order "
        "does not. Top-k attention, which keeps only the highest scores, is the likely cause."
    )


def _additive_positions(subject: Subject, X: Array, copies: float) -> str | None:
    if contrasts.copying(subject.access, 0 * X[:1]) <= max(subject.limit, copies / APART**2):
        return None
    return "Even zero tokens differ by position. Additive position encodings are the likely cause."


def _ignored_tokens(subject: Subject, X: Array, order: float) -> str | None:
    access, X, least = subject.access, X[: ROWS // 2], min(APART * subject.noise, order / APART)
    if contrasts.swapping_last(access, X) <= least:
        return (
            "The last token has no special role. The oracle probably returns another position's "
            "output than the last."
        )
    # A steep position bias also hides a distant token, but not a large one.
    if access.domain.contains(large := X / SMALL) and not any(
        contrasts.negating(access, tokens, 0) > least for tokens in (large, X)
    ):
        return (
            f"The first of {X.shape[1]} tokens has no effect. A mask or a sliding window is the "
            "likely cause."
        )
    return None


def _relative_positions(subject: Subject, X: Array, order: float) -> str:
    """A bias that is added to the scores outweighs small ones, and large ones outweigh it."""
    access, large = subject.access, subject.far * X
    if (
        access.domain.contains(large)
        and contrasts.reversing(access, large) < subject.far * order / APART**2
        and contrasts.reversing(access, SMALL * X) > SMALL * order / APART
    ):
        return (
            "Order matters on small tokens and not on large ones. A position bias that is added "
            "to the scores, as in ALiBi or T5, is the likely cause."
        )
    return (
        "Order matters, except among copies of one token. Rotary or other relative positions are "
        'the likely cause. For rotary ones, from_pretrained takes positions="zero".'
    )
