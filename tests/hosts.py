"""A tiny random model of some families, and what one of its blocks sees and gives."""

from typing import NamedTuple

import torch
import transformers


class Paths(NamedTuple):
    blocks: str = "layers"
    attention: str = "self_attn"


KINDS = {
    **dict.fromkeys(["llama", "mistral", "qwen2"], Paths()),
    **dict.fromkeys(["gpt_neox", "vit"], Paths(attention="attention")),
    **dict.fromkeys(
        ["bert", "electra", "roberta", "xlm-roberta"], Paths("encoder.layer", "attention")
    ),
    "distilbert": Paths("transformer.layer", "attention"),
    "gpt2": Paths("h", "attn"),
    "whisper": Paths("encoder.layers"),
}

SIZE = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 9}
GROUPED = {"num_key_value_heads": 2, "head_dim": 6, "attention_bias": True}
HALF_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
WHISPER = {
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    **{"decoder_layers": 1, "decoder_attention_heads": 4, "max_source_positions": 5},
    **{"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_mel_bins": 3},
}
OPTIONS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_attention_heads": 2, "rope_parameters": HALF_ROTARY},
    "vit": {"image_size": 4, "patch_size": 2},
    "whisper": WHISPER,
    "llama": GROUPED,
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
}
ROTARY = ["gpt_neox", "llama", "mistral", "qwen2"]
POST_NORM = ["bert", "distilbert", "electra", "roberta", "xlm-roberta"]


def tiny(kind, auto=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    fields = SIZE | {"intermediate_size": 8} | OPTIONS.get(kind, {}) | changes
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **fields)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def block_in(model, layer):
    return model.base_model.get_submodule(KINDS[model.config.model_type].blocks)[layer]


def attention_in(model, layer):
    return block_in(model, layer).get_submodule(KINDS[model.config.model_type].attention)


def saved(kind, folder, **changes):
    model = tiny(kind, **changes)
    model.save_pretrained(folder)
    return model.double()


@torch.no_grad()
def forward(model, **inputs):
    """The last hidden states, for a few tokens, an image or a sound."""
    generator = torch.Generator().manual_seed(0)
    kind, like = model.config.model_type, {"dtype": model.dtype, "generator": generator}
    if kind == "vit":
        return model(torch.randn(1, 3, 4, 4, **like))[0]
    if kind == "whisper":
        return model.encoder(torch.randn(1, 3, 10, **like))[0]
    return model(input_ids=torch.tensor([[3, 4, 5, 6, 7]]), **inputs)[0]


def watch(module):
    """A dictionary that gets the module's tokens as "x" and its last output as "y"."""
    seen = {}

    def hook(_, args, named, y):
        y = y[0] if isinstance(y, tuple) else y
        seen.update(x=(args[0] if args else named["hidden_states"]).numpy(), y=y[:, -1].numpy())

    module.register_forward_hook(hook, with_kwargs=True)
    return seen
