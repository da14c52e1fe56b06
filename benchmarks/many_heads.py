"""Today's models: families by name, and layers with many heads. All answers are float32.

Arguments choose rows of `CASES` by name. With none, all of them run.
"""

import sys
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import transformers
from harness import Meter, Table, alone, broken_promises, peak_gigabytes

import headwise


class Case(NamedTuple):
    model: object  # a name, or a function that gives a config
    part: str
    worst: float  # the targets
    queries: float = np.inf
    seconds: float = np.inf
    layer: int = 0


def llama(d, heads, groups):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "hidden_size": d}
    sizes |= {"intermediate_size": 8 * d // 3, "num_hidden_layers": 1, "vocab_size": 8}
    return transformers.LlamaConfig(**sizes)


def small(kind):
    """The initial weights are as large as training makes them."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 8}
    sizes |= {"num_hidden_layers": 4, "intermediate_size": 96, "initializer_range": 0.125}
    ids = dict.fromkeys([f"{x}_token_id" for x in ("pad", "bos", "eos", "cls", "sep")], 0)
    towers = {"text_config": sizes | ids, "vision_config": sizes}
    return transformers.AutoConfig.for_model(kind, **towers if kind == "clip" else sizes | ids)


CASES = {
    **{
        kind: Case(partial(small, kind), "sublayer", 1e-3, layer=3)  # ModernBERT's has no window
        for kind in ("phi3", "mixtral", "modernbert", "clip", "dinov2")
    },
    "dinov2-small": Case("facebook/dinov2-small", "sublayer", 1e-3, layer=5),
    **{
        f"rotary-{H}": Case(partial(llama, 16 * H, H, H), "attention", 3e-3)
        for H in (8, 16, 32, 64)
    },
    "llama-block": Case(partial(llama, 512, 32, 8), "block", 3e-3, 60_000, 600),
    "smol-1.7b": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", "sublayer", 1e-2, layer=10),
}


def trial(case):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        if callable(name := case.model):
            torch.manual_seed(0)
            transformers.AutoModel.from_config(name()).save_pretrained(name := folder)
        oracle = headwise.from_pretrained(name, case.layer, part=case.part, dtype="float32")
        truth = headwise.read_weights(name, case.layer, part=case.part)
    meter, loaded = Meter(oracle), peak_gigabytes()
    recover = headwise.recover_from_block if case.part == "block" else headwise.recover
    try:
        result = recover(meter, oracle.dim, rng=100, progress=False)
    except headwise.RecoveryError as error:
        return [" ".join(str(error).split())], False
    seconds, memory = meter.elapsed(), peak_gigabytes()
    found = headwise.compare(result.model, truth)
    figures = [max(match.error for match in found.matched), meter.queries, seconds, memory]
    met = np.all(np.less_equal(figures, [case.worst, case.queries, case.seconds, 8]))
    met = met and not (found.unmatched or found.differences or broken_promises(result, found))
    heads = f"{len(found.matched)} of {truth.heads}"
    return [heads, *figures[:2], f"{seconds:.0f}", f"{loaded:.1f} GB", f"{memory:.1f} GB"], met


if __name__ == "__main__":
    header = "Heads", "Worst head", "Queries", "Seconds", "Memory once loaded", "Memory"
    table = Table("Layer", *header)
    for name in sys.argv[1:] or CASES:
        cells, met = alone(trial, CASES[name])
        table.row(name, *cells, met=met)
    sys.exit(Table.missed)
