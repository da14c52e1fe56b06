"""One record for each family of model: its classes, and where its block keeps each part."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's, so a record says only where a family departs from those."""

    model_type: str | None  # in a Hugging Face config
    # Exact names of classes, since a look-alike may add what the projections omit.
    attention_class: str
    block_class: str
    blocks: str = "layers"  # the list of them, in the base model
    attention: str = "self_attn"  # in a block, as are the next three
    norm: str = "input_layernorm"
    network_norm: str = "post_attention_layernorm"
    network_end: str = "mlp"  # the last module of the feed-forward network, before its residual
    pre_norm: bool = True
    arguments: tuple[None, ...] = ()  # that a block requires after the tokens: an empty mask
    # In the attention: Q, K and V, or one module for all three, and then O.
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    interleaved: bool = False  # whether each head's rows of Q, K and V lie together
    heads: str = ""  # where they are, if the attention module holds the residual and the norm too
    width: str = "head_dim"  # their attribute for it
    rotary: bool = True
    window: Literal["none", "all layers", "by layer type"] = "none"  # where the config's applies
    old_fields: tuple[str, ...] = ("rope_theta", "rope_scaling")  # that transformers translates
    # In a pre-norm block: the network's gates if it has any, its inputs, and its outputs.
    network: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    def norm_first(self, block: Any) -> bool:
        return bool(getattr(block, "norm_first", self.pre_norm))  # torch's layer has a choice


_plain = partial(Family, rotary=False)
_bert = partial(
    _plain,
    blocks="encoder.layer",
    attention="attention",
    norm="attention.output.LayerNorm",
    network_norm="output.LayerNorm",
    network_end="output.dense",
    pre_norm=False,
    projections=("self.query", "self.key", "self.value", "output.dense"),
    heads="self",
    width="attention_head_size",
)

FAMILIES = [
    Family("llama", "LlamaAttention", "LlamaDecoderLayer"),
    Family("mistral", "MistralAttention", "MistralDecoderLayer", window="all layers"),
    Family("qwen2", "Qwen2Attention", "Qwen2DecoderLayer", window="by layer type"),
    Family(
        *("gpt_neox", "GPTNeoXAttention", "GPTNeoXLayer"),
        attention="attention",
        projections=("query_key_value", "dense"),
        interleaved=True,
        network=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
        width="head_size",
        old_fields=(*Family.old_fields, "rotary_pct", "rotary_emb_base", "partial_rotary_factor"),
    ),
    _bert("bert", "BertAttention", "BertLayer"),
    _bert("electra", "ElectraAttention", "ElectraLayer"),
    _bert("roberta", "RobertaAttention", "RobertaLayer"),
    _bert("xlm-roberta", "XLMRobertaAttention", "XLMRobertaLayer"),
    _plain(
        *("distilbert", "DistilBertSelfAttention", "TransformerBlock", "transformer.layer"),
        *("attention", "sa_layer_norm", "output_layer_norm", "ffn"),
        pre_norm=False,
        projections=("q_lin", "k_lin", "v_lin", "out_lin"),
        width="attention_head_size",
    ),
    _plain(
        *("gpt2", "GPT2Attention", "GPT2Block", "h", "attn", "ln_1", "ln_2"),
        projections=("c_attn", "c_proj"),
        network=("mlp.c_fc", "mlp.c_proj"),
    ),
    _plain(
        *("vit", "ViTAttention", "ViTLayer", "layers"),
        *("attention", "layernorm_before", "layernorm_after"),
        network=("mlp.fc1", "mlp.fc2"),
    ),
    _plain(
        *("whisper", "WhisperAttention", "WhisperEncoderLayer", "encoder.layers"),
        *("self_attn", "self_attn_layer_norm", "final_layer_norm", "fc2"),
        arguments=(None,),
        projections=("q_proj", "k_proj", "v_proj", "out_proj"),
        network=("fc1", "fc2"),
    ),
    _plain(
        *(None, "MultiheadAttention", "TransformerEncoderLayer", "layers"),
        *("self_attn", "norm1", "norm2", "linear2"),
        projections=(),  # it keeps them in tensors of its own
        network=("linear1", "linear2"),
    ),
]
# By `model_type`: well-known families, and the step of their attention that the formula lacks.
OUTSIDE = {
    "gemma2": "Gemma 2 passes its scores through a tanh (soft-capping)",
    "qwen3": "Qwen3 normalises each head's query and key (QK-norm)",
    "t5": "T5 adds a learned relative position bias to its scores",
}


def refuse_outside(model_type: object) -> None:
    if feature := OUTSIDE.get(str(model_type)):
        raise ValueError(f"{feature}, which is outside the attention formula.")


def family_named(name: str, model_type: object) -> Family:
    """For the model called `name`."""
    refuse_outside(model_type)
    known = {family.model_type: family for family in FAMILIES if family.model_type}
    if model_type not in list(known):
        raise ValueError(
            f"{name} has the model type {model_type!r}. Supported: {', '.join(sorted(known))}."
        )
    return known[str(model_type)]
