"""Whole small blocks in float32: trained ones without positions, and tiny rotary ones.

Arguments choose rows of `BLOCKS` by the start of their names. With none, all of them run.
"""

import sys
import time
from functools import partial

import numpy as np
import torch
import transformers
from harness import Table, attempt, broken_promises, in_parallel
from torch import nn
from trained_layers import examples

import headwise

RUNS, STEPS, HEADS = 20, 150, 4
SCALED = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


class NanoBlock(nn.Module):
    """A block as nanoGPT writes it, with its initial weights."""

    def __init__(self, dim):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.c_attn, self.c_proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        for weight in (x for x in self.parameters() if x.ndim == 2):
            nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))

    def truth(self):
        biases = dict(zip(("q_bias", "k_bias", "v_bias"), self.c_attn.bias.chunk(3), strict=True))
        norm = headwise.Norm("layer", "before", self.ln_1.eps, self.ln_1.weight, self.ln_1.bias)
        weights = *self.c_attn.weight.chunk(3), self.c_proj.weight
        return headwise.Attention.from_qkv(*weights, HEADS, norm=norm, residual=True, **biases)


def encoder(dim):
    return nn.TransformerEncoderLayer(dim, HEADS, 4 * dim, 0, norm_first=True, batch_first=True)


def trained(make, dim, seed):
    block, task = make(dim), ("nearest", "marked")[seed % 2]
    adam = torch.optim.AdamW(block.parameters(), 3e-3)
    for _ in range(STEPS):
        x, y = examples(task, 32, dim)
        adam.zero_grad()
        nn.functional.mse_loss(block(x)[:, -1], y).backward()
        adam.step()
    return block.eval()


def rotary(family, scaled, _):
    """With scores of order one, and with gains and biases that are not the initial ones."""
    extra = {} if family == "gpt_neox" else {"num_key_value_heads": HEADS // 2}
    extra |= {"rope_parameters": dict(SCALED)} if scaled else {}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": HEADS}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=1, vocab_size=8, initializer_range=0.1, **sizes, **extra
    )
    block = transformers.AutoModel.from_config(config).layers[0]
    for vector in (x for x in block.parameters() if x.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    return block.eval()


BLOCKS = {
    f"{name}, d = {dim}": partial(trained, make, dim)
    for name, make in (("nanoGPT", NanoBlock), ("TransformerEncoderLayer", encoder))
    for dim in (32, 64)
} | {
    f"{family}, {'YaRN' if scaled else 'default'}": partial(rotary, family, scaled)
    for family in ("llama", "qwen2", "gpt_neox")
    for scaled in (False, True)
}
BLOCKS[INITIAL := "nanoGPT, initial"] = lambda _: NanoBlock(32).eval()


def trial(name, seed):
    """The worst head's error, the queries and the seconds. It is None if the run raised."""
    torch.set_num_threads(1)
    torch.manual_seed(700 + seed)
    block = BLOCKS[name](seed)
    own = isinstance(block, NanoBlock)
    truth = block.truth() if own else headwise.read_weights(block, part="block")
    oracle, start = headwise.from_torch(block), time.process_time()
    if not (result := attempt(headwise.recover_from_block, oracle, truth.dim, rng=seed)):
        return None
    seconds, found = time.process_time() - start, headwise.compare(result.model, truth)
    wrong = broken_promises(result, found) or found.unmatched or found.differences
    return np.inf if wrong else max(m.error for m in found.matched), result.queries, seconds


if __name__ == "__main__":
    table = Table("Block", "Returned", "Worst head", "Median queries", "Most CPU seconds")
    for name in (x for x in BLOCKS if x.startswith(tuple(sys.argv[1:] or [""]))):
        found = [x for x in in_parallel(trial, [(name, seed) for seed in range(RUNS)]) if x]
        errors, queries, seconds = np.transpose(found or [[np.inf, 0, 0]])
        cells = [errors.max(), int(np.median(queries)), f"{seconds.max():.0f}"]
        met = len(found) >= 0.95 * RUNS and errors.max() <= (1e-2 if name == INITIAL else 1e-3)
        table.row(name, f"{len(found)} of {RUNS}", *cells, met=met)
    sys.exit(Table.missed)
