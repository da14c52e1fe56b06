"""The hidden layers."""

from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

from headwise.arrays import floats
from headwise.models.attention import Attention
from headwise.models.base import Model, attention_of
from headwise.models.block import Block
from headwise.models.feed_forward import FeedForward
from headwise.models.norms import Norm
from headwise.sweeping.kinds import KINDS

FORMS = "bare", "norm", "rotary", "block"
PROJECTED = FORMS[2:]  # drawn as a real layer's four projections are
BASE = 10_000  # of the rotary angles


@dataclass(frozen=True)
class Population:
    """The layers of one kind, size and form. A rank of None is the usual one for the form."""

    kind: str
    dim: int
    heads: int
    outputs: int
    rank: int | None = None
    form: str = "bare"

    @property
    def width(self) -> int:
        return self.rank or (self.dim // self.heads if self.form in PROJECTED else self.dim)

    @property
    def parameters(self) -> int:
        """The free entries of every W and v."""
        d, r, k = self.dim, self.heads and self.width, self.outputs
        return self.heads * (r * (2 * d - r) + min(r, k) * (d + k - min(r, k)))

    def draw(self, rng: np.random.Generator, dtype: str = "float64") -> Model:
        if self.form in PROJECTED:
            return self._projected(rng)
        first, second = (Attention.random(self.dim, self.heads, self.rank, rng) for _ in range(2))
        v = first.v
        if self.outputs > 1:
            inner = min(self.width, self.outputs)
            v = rng.normal(0, self.dim**-0.5, (*v.shape, inner if self.rank else self.outputs))
            v = v @ rng.normal(0, inner**-0.5, (len(v), inner, self.outputs)) if self.rank else v
        parts = {"W": first.W, "v": v} | KINDS[self.kind](first.W, v, second.W)
        parts = {name: np.asarray(part, dtype) for name, part in parts.items()}
        return Attention(**parts, norm=Norm("layer") if self.form == "norm" else None)

    def _projected(self, rng: np.random.Generator) -> Model:
        def matrix(rows: int, columns: int) -> np.ndarray:
            return rng.normal(0, columns**-0.5, (rows, columns))

        d, H, r, norm = self.dim, self.heads, self.width, Norm("layer")
        q, k, v, o = (*(matrix(H * r, d) for _ in "qkv"), matrix(self.outputs, H * r))
        if self.form == "rotary":
            return Attention.from_qkv(q, k, v, o, H, angles=BASE ** -(np.arange(r // 2) / (r // 2)))
        network = FeedForward(matrix(4 * d, d), matrix(d, 4 * d).T, activation="gelu", norm=norm)
        return Block(Attention.from_qkv(q, k, v, o, H, norm=norm, residual=True), network)

    def lack(self) -> str | None:
        """Why there is no such layer, with all its heads distinct and in use."""
        if self.kind != "random" and self.form != "bare":
            return "a hard kind needs the form 'bare'"
        if self.form in PROJECTED and (not self.heads or self.width < 2):
            return "this form needs heads, with a rank of at least 2"
        if self.form == "block" and self.outputs != self.dim:
            return "a block has as many outputs as dimensions"
        if self.width > self.dim:
            return "the rank is above the dimension"
        return (
            None
            if self.kind == "random" or (self.heads and self._has_room())
            else "the size has no room for it"
        )

    def _has_room(self) -> bool:
        try:
            model = self.draw(np.random.default_rng(0))
        except (IndexError, ValueError):
            return False
        ranks = [np.linalg.matrix_rank(head.W.dense()) for head in attention_of(model).heads]
        return model._canonical().heads == self.heads and max(ranks) <= self.width

    def stamp(self) -> str:
        """What tells its layers from others with the same labels."""
        return ""


@dataclass(frozen=True)
class Given(Population):
    """A user's own layer, whose name stands for the kind."""

    model: Model = field(kw_only=True, repr=False)

    @classmethod
    def of(cls, name: str, model: Model) -> "Given":
        layer = attention_of(model := model._canonical())
        form = "rotary" if layer.rotary else "norm" if layer.norm else "bare"
        form = form if isinstance(model, Attention) else type(model).__name__.lower()
        outputs = model(np.ones((1, 1, model.dim))).size
        return cls(name, model.dim, model.heads, outputs, None, form, model=model)

    def draw(self, rng: np.random.Generator, dtype: str = "float64") -> Model:
        return self.model

    def stamp(self) -> str:
        """Of a few answers, to fewer digits than another machine's rounding would change."""
        answers = floats(self.model(np.random.default_rng(0).standard_normal((2, 3, self.dim))))
        return sha256(" ".join(f"{x:.5e}" for x in answers.flat[:16]).encode()).hexdigest()


def papers_queries(dim: int, heads: int) -> int:
    """What the paper's Algorithm 1 asks of a scalar layer (Theorem 5.1)."""
    return 4 * heads * dim**2 - 2 * heads + 1
