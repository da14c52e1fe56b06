"""Why a run is refused. Code passes a cause and its figures round, and only here are they words."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, unique
from typing import Any

SPREAD_OUT = "Attention stays spread out however large the tokens are"
COPIES_ALONE = "Copies of one token change the answer, and the order of the tokens does not"


@dataclass(frozen=True)
class Reason:
    cause: "Cause"
    figures: dict[str, Any]  # a figure may be another reason

    def __str__(self) -> str:
        return str(self.cause.value.format(**self.figures))

    def causes(self) -> Iterator["Cause"]:
        yield self.cause
        for figure in self.figures.values():
            yield from figure.causes() if isinstance(figure, Reason) else ()


@unique
class Cause(Enum):
    """Call a member with the figures that its sentence names, to get a `Reason`."""

    def __call__(self, **figures: Any) -> Reason:
        return Reason(self, figures)

    OTHER = "{text}"
    UNKNOWN = "The cause is unknown."
    NO_SIGN = (
        "Further queries, as far as the limits allowed, named no variant of attention. "
        "Beyond what the methods reported, the cause is unknown."
    )

    # What the probe measured
    NOT_LINEAR = (
        "This is not an attention layer alone: its answer to one token is not linear in that "
        "token (off by {share:.1e}, far above its noise). {why}"
    )
    ORDER_MATTERS = (
        "This is not softmax attention without positions: reordering and repeating the tokens "
        "changes its answer (by {share:.1e}, far above its noise). {why}"
    )
    ROWS_MIX = (
        "Rows of a batch affect each other: an answer moved by {share:.1e} of its size when "
        "other rows changed. {why}"
    )
    CONSTANT = (
        "The answers are all the same on ordinary tokens, but vary on those of {size:.0e}. "
        "Rounding far coarser than the outputs does this, as does an activation that is flat "
        "there, and which it is remains unknown. If the answers are rounded, keep more decimals."
    )

    # Variants of attention
    COUNT_AND_ORDER = "The number and the order of the tokens matter too. The cause is unknown."
    COPIES = "Copies of one token change the answer too. The cause is unknown."
    BATCH_AS_SEQUENCE = (
        "The tokens before the last have no effect, so the batch is probably taken for the "
        "sequence. The input is (batch, n, dim), so nn.MultiheadAttention needs "
        "`batch_first=True`, unless it goes to from_torch alone."
    )
    SHARED_RANGE = (
        "An answer depends on other rows only through the largest of them. Activations that are "
        "quantised with one range for the batch, as in dynamic int8, are the likely cause. "
        "Query the layer without quantisation."
    )
    ROUNDING = (
        "The answers repeat, but move in steps of about {share:.0e} of their size. Rounding does "
        "this, as with int8 or half-precision activations, and it can hide other causes. Query "
        "the layer in float32, without quantisation."
    )
    CLIPPING = (
        "Answers to one token are linear up to a sharp corner, and then level off. Clipping is the "
        "likely cause, as of the projections by `clip_qkv`. Query the layer without it, or set "
        "`max_norm` below the corner."
    )
    NORMALISED = (
        "Answers to one token level off smoothly as it grows. A LayerNorm before or after the "
        "attention, or a smooth cap such as tanh, is the likely cause. A norm is recovered only if "
        "its eps is positive and under the root, and one after the attention only from the whole "
        "output."
    )
    ACTIVATION = (
        "The bend grows with the token, and copies of the token change nothing. A feed-forward "
        "block, a gate or an activation is the likely cause. Query the attention with its norm "
        "alone, or give one pre-norm block to recover_from_block."
    )
    QK_NORM = (
        f"{SPREAD_OUT}, and depends smoothly on their directions. QK-norm is the likely cause."
    )
    BOUNDED_SCORES = f"{SPREAD_OUT}. Whether capping or normalising bounds the scores is unknown."
    CAPPED_SCORES = (
        f"{SPREAD_OUT}, and its weights then take only a few values. A cap on the scores is the "
        "likely cause, from a tanh or from clipped queries and keys."
    )
    NORMED_KEYS = (
        "A token's share of the attention depends on its direction, but not on its length. A "
        "norm on queries and keys (QK-norm), as in Qwen3 and Gemma 3, is the likely cause."
    )
    NORMED_OUTPUT = (
        "What the attention adds follows its values' direction, but not their size. A norm on "
        "the attention's output, as in Gemma 2, is the likely cause."
    )
    INNER_RESIDUAL = (
        "The normalised last token adds a term of its own, however many tokens there are. A "
        "residual connection that starts after the norm, as in `z + attention(z)` with "
        "`z = norm(x)`, is the likely cause. Query the layer without the norm, as a function of z."
    )
    SINK = (
        f"{COPIES_ALONE}. The change vanishes on large tokens. An attention sink is the likely "
        "cause: one more term in the softmax, such as a learned logit or `add_zero_attn`."
    )
    UNNORMALISED = f"{COPIES_ALONE}. Weights that do not sum to one are the likely cause."
    NO_SOFTMAX = (
        "Each token adds to the answer whatever the others are. Weights that do not sum to one, "
        "as in ReLU or sigmoid attention, are the likely cause."
    )
    TOP_K = (
        "Answers to two tiny tokens are linear, and those to many are not, in whatever order. "
        "Top-k attention, which keeps only the highest scores, is the likely cause."
    )
    ADDED_POSITIONS = (
        "Even zero tokens differ by position. Additive position encodings are the likely cause."
    )
    OTHER_POSITION = (
        "The last token has no special role. The oracle probably returns another position's "
        "output than the last."
    )
    RELATIVE_POSITIONS = (
        "Order matters only through the tokens' scores, and every distance counts. Rotary or "
        "other relative positions are the likely cause. Rotary ones are recovered from vector "
        'outputs and four tokens or more. Otherwise from_pretrained takes positions="zero".'
    )
    POSITION_BIAS = (
        "Order matters on small tokens and not on large ones. A position bias that is added "
        "to the scores, as in ALiBi or T5, is the likely cause."
    )
    MASK = (
        "Token {place} of {length} has no effect, even when it is large. A mask or a sliding "
        "window is the likely cause."
    )

    # Blocks, and a norm after the residual
    BLOCK = (
        "The oracle acts as a whole pre-norm block: it has a residual connection, a norm before "
        "its attention, and a further part that is not linear. If that part is a feed-forward "
        "network, use headwise.recover_from_block, or --block, to recover the attention half, and "
        "recover_whole_block, or --whole-block, for all of it."
    )
    NO_BLOCK = "The oracle is not a pre-norm block: {seen}."
    NO_SPIKE = (
        "Recovering a block needs a last token with entries of 16,384 or more, which freeze its "
        "feed-forward network. So a block that limits its inputs cannot be recovered. Query it "
        'without the limit, or query its attention and norm alone, as part="sublayer" does. {seen}'
    )
    LIMITED_IF_BLOCK = (
        "If the oracle is a whole block, it limits its inputs, and so cannot be recovered."
    )
    STACK = (
        "The oracle is not one block: the tokens are changed before they reach a norm, as they are "
        "in a stack of blocks. Query one block at a time."
    )
    POSITION_TABLE = (
        "The oracle is not one block: the tokens are changed before they reach a norm, and "
        "repeating a token moves its answer by {share:.0%}. A table of positions that is added to "
        "the tokens is the likely cause. Query the block without it."
    )
    NORMED_OUTPUT_ALONE = (
        "The oracle is not a pre-norm block: what its attention adds stays small beside a huge "
        "token, but no norm comes before the attention. A norm on the attention's output, as in "
        "OLMo 2, is the likely cause."
    )
    POST_NORM = (
        "The oracle's outputs come from a LayerNorm or an RMSNorm, but single tokens do not act "
        "linearly beneath it. A post-norm block is the likely cause, or else a second norm before "
        "the attention. No input freezes such a block's network. Query the attention with its own "
        'residual and norm, as part="sublayer" does.'
    )
    COARSE_NORM = (
        "The oracle has a norm after its residual, and a noise of {noise:.0e}. Undoing that norm "
        "takes half of the digits, so query it in float32 or float64. If it is a post-norm block, "
        "it cannot be recovered in any type."
    )
    NO_LARGE_TOKENS = (
        "The oracle's outputs come from a LayerNorm or an RMSNorm. Undoing that takes very long "
        "tokens, which max_norm or the oracle's own range rules out. Query it in float32 or "
        "float64, without a limit."
    )

    # A block's feed-forward network
    NO_UNITS = (
        "Beside its attention, the block is linear in the normalised token, as far as the noise "
        "shows. If it has no feed-forward network, use `recover`."
    )
    ENDLESS_SLOPES = (
        "The slopes of the block's network span more than {rank:,} dimensions, or have no clear "
        "end above the noise. Each unit takes one dimension, and a gated unit two. The likely "
        "causes are more units than that, a mixture of experts, a further norm or layer inside the "
        "network, and half precision."
    )
    EXPERTS = (
        "What the block's network adds jumps between nearly equal tokens. A mixture of experts "
        "does that, and so does an activation with a step. `recover_from_block` may still give the "
        "attention."
    )
    NO_DIRECTIONS = (
        "The slopes of the block's network do not part into units. They cannot if its activation "
        "is nearly a parabola on the inputs that it gets, as under GPT-2's small initial weights. "
        "Coarse answers do the same. `recover_from_block` may still give the attention."
    )
    POOR_NETWORK = (
        "The network is off at most points. Many rarely active units can stall the learner so, and "
        "so can an activation other than {known}."
    )
    LINEAR_TERM = (
        "What is missing is linear in the token. A unit that is always on does that, as do a "
        "leaky activation and an error in the heads' values."
    )
    PARTIAL_BLOCK = "`.partial` on this error holds the model."
    MANY_UNITS = (
        "The network has {units:,} units, but max_units={most:,}. Raise it or leave it out."
    )
    OTHER_ACTIVATION = (
        "The network's units follow none of the activations tried ({tried}): the best misses "
        "{share:.0%} of a typical unit's curve."
    )

    # What became of the methods and their models
    NO_METHOD = "No method can take this problem."
    NO_MODEL = "No model passed the check, in {queries:,} queries."
    METHOD_FAILED = "{method}: {why}.{advice}"
    REJECTED = "The model does not pass: {objection}."
    PARTIAL = (
        "`.partial` on this error holds the best model, and `tol` sets the output error that "
        "passes."
    )
    SHORTER = "With max_length={length} it would pass, as a model of sequences no longer than that."
    STORED_ANSWERS = (
        "This run used stored answers from the checkpoint {path}. If the oracle has changed since, "
        "even in its precision, name another file."
    )


# These speak of our own methods and keywords, and not of the oracle.
OURS = {Cause.NO_METHOD, Cause.NO_MODEL, Cause.METHOD_FAILED, Cause.NO_SIGN}
OURS |= {Cause.PARTIAL, Cause.PARTIAL_BLOCK, Cause.SHORTER}
