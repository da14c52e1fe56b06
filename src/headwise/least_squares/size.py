"""How large a layer dense least squares can take, and how many answers it needs."""

from headwise.models.layer import Layer

MAX_PARAMETERS = 1_500  # a step costs the cube of this, and a fit takes hundreds
MAX_HEADS = 12  # or growth would go on and on towards a function that is not attention
SEARCHING, FINISHING = 5, 10  # answers for each parameter; the second only if they are noisy


def most_heads(dim: int, outputs: int) -> int:
    return min(MAX_HEADS, (MAX_PARAMETERS - (dim + 1) * outputs) // (dim * (dim + 1 + outputs)))


def too_large(dim: int, outputs: int, heads: int | None) -> str | None:
    """Why this layer is too large, if it is. It needs room for one spare head."""
    if most_heads(dim, outputs) > (heads or 1):
        return None
    return (
        f"it takes at most {MAX_PARAMETERS:,} parameters and {MAX_HEADS} heads, one spare "
        f"included, and each head here has {dim * (dim + 1 + outputs):,} or more"
    )


def queries_for(layer: Layer, heads: int, each: float) -> int:
    """The queries that give `each` answers for every parameter of so many heads."""
    d, k = layer.skip.shape
    scoring, linear = heads * d * (d + 1), (heads + 1) * d + 1
    return int(max(each * (scoring // k + linear), 2 * scoring // max(min(heads, k), 1))) + 200
