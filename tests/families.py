"""What the adapter makes of a small random model of each family. Run it for the docs' table."""

import re
from functools import partial
from tempfile import TemporaryDirectory

import torch
import transformers
from hosts import WHISPER

from headwise import from_pretrained, read_weights, substitute

SIZES = {
    **{"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"num_hidden_layers": 2, "vocab_size": 9, "image_size": 8, "patch_size": 4},
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"], 12),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 12),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id"], 0),
    **{"sep_token_id": 0, "num_experts_per_tok": 2, "word_embed_proj_dim": 32, "rotary_dim": 4},
    **{"decoder_layers": 1, "decoder_attention_heads": 4, "sliding_window": 3},
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
USUAL = """
bart beit bert bloom clip clip:vision codegen cohere deberta-v2 deit dinov2 distilbert electra
ernie4_5 falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite llama
llava llava:vision mistral mixtral modernbert mpnet nemotron olmo olmo2 opt phi phi3 qwen2
qwen2_moe qwen3 roberta siglip:vision stablelm starcoder2 t5 vit xlm-roberta
"""
# By model type, with the tower to take: what to set beside `SIZES`.
FAMILIES = {
    **{kind: {} for kind in USUAL.split()},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
    "dinov3_vit": {},
    "mamba": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "wav2vec2": {"conv_dim": [8], "conv_kernel": [400], "conv_stride": [320]},
    "whisper": WHISPER | {"encoder_layers": 2},
}


def small_config(kind, **changes):
    default = transformers.AutoConfig.for_model(kind)
    fields = {*default.to_dict(), *default.attribute_map}
    parts = {
        name: small_config(part.model_type).to_dict()
        for name in ("text_config", "vision_config")
        if (part := getattr(default, name, None))
    }
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    if kind == "gpt_bigcode":
        del sizes["num_key_value_heads"]
    return type(default)(**sizes | parts | changes)


def small_model(kind, **changes):
    torch.manual_seed(0)
    config, kernel = small_config(kind, **changes), {"attn_implementation": "eager"}
    model = transformers.AutoModel.from_config(config, experts_implementation="eager", **kernel)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


@torch.no_grad()
def hidden_states(model, tower):
    """What enters layer 1 of that tower and what leaves it, in the model's own forward pass."""
    names = ["vision_model", "vision_tower"] if tower else ["text_model", "language_model"]
    model = next((getattr(model, x) for x in names if hasattr(model, x)), model)
    model = model.encoder if model.config.is_encoder_decoder else model
    shapes = {"pixel_values": (2, 3, 8, 8), "input_features": (2, 3, 10), "input_values": (2, 2000)}
    x = torch.tensor([[3, 4, 5, 6, 7, 8, 2], [2, 2, 8, 7, 3, 5, 4]])
    if shape := shapes.get(model.main_input_name):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    lists = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == 2)
    seen = []

    def note(_, args, named, y):
        seen.extend(
            [args[0] if args else named["hidden_states"], y if torch.is_tensor(y) else y[0]]
        )

    with next(lists)[1].register_forward_hook(note, with_kwargs=True):
        model(x)
    return seen


def same(found, expected):
    found = torch.as_tensor(found).float()
    assert (found - expected).norm() < 1e-4 * expected.norm()


def refusal(error, folder):
    """Its cause, without the names that vary."""
    text = str(error).replace(folder, "It").split(". ")[0].rstrip(".")
    text = re.sub(r", which is outside.*|, so .*", "", text)
    return re.sub(r"^This (\w+Layer|\w+Block|block)\b(?!')", "It", text) + "."


def survey(name):
    """The largest part whose oracle equals the host, and the same for its weights; and why."""
    kind, _, tower = name.partition(":")
    model, where = small_model(kind, **FAMILIES[name]), {"layer": 1, "tower": tower or None}
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        try:
            oracle = from_pretrained(folder, part="block", **where)
        except ValueError as error:
            return "Refused", "", refusal(error, folder)
        x, y = hidden_states(model, tower)
        same(oracle.every_position()(x.numpy()), y)
        same(oracle(x.numpy()), y[:, -1])
        cause, read = "", partial(read_weights, folder, **where)
        for part in "whole", "sublayer", "attention":
            try:
                truth = read(part=part)
            except ValueError as error:
                cause = refusal(error, folder)
                continue
            # The copy goes into a host whose own queries are spoilt.
            blank = small_model(kind, **FAMILIES[name])
            for key, parameter in blank.named_parameters():
                if re.search(r"\.1\..*(\bq|query|Wqkv|c_attn)\w*\.weight", key) and (
                    ("vision" in key) == bool(tower) or not hasattr(blank.config, "vision_config")
                ):
                    parameter.data.neg_()
            assert (hidden_states(blank, tower)[1] - y).norm() > 1e-4 * y.norm()
            same(hidden_states(substitute(blank, truth, **where), tower)[1], y)
            return "Served", part, cause
        return "Served", "", cause


def row(name):
    served, part, cause = survey(name)
    return f"| `{name}` | {served} | {part} | {cause} |".replace("|  ", "| ")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model type | Oracle | Weights | Why no more |", "|---|---|---|---|", sep="\n")
    for name in sorted(FAMILIES):
        print(row(name))
