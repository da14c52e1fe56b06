"""Where a family of Hugging Face models departs from the usual in a way that no structure shows.

Weights are always confirmed against the forward pass, so a missing record ends in a refusal.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    interleaved: bool = False  # whether each head's rows of a fused Q, K and V lie together
    adjacent: bool = False  # whether a rotary plane is two neighbouring rows, not one of each half
    gain_offset: float = 0  # what its norms add to their weights
    upstreamed: bool = False  # whether transformers' code replaced that of its `auto_map`


USUAL = Family()
FAMILIES = {
    **dict.fromkeys(["gpt_neox", "persimmon"], Family(interleaved=True)),
    **dict.fromkeys(["cohere", "ernie4_5", "glm", "gptj", "helium"], Family(adjacent=True)),
    **dict.fromkeys(["gemma", "nemotron"], Family(gain_offset=1)),
    "phi3": Family(upstreamed=True),
}


def family_of(model_type: object) -> Family:
    return FAMILIES.get(str(model_type), USUAL)
