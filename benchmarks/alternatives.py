"""What else a user might try: distillation, and a scalar read-out.

The argument "adam" or "scalar" runs one of them alone.
"""

import sys
import time

import numpy as np
import torch
from harness import GPT2, MINILM, Meter, Table

import headwise

LENGTH, SIZE, BATCH, RATE = 4, 0.7, 256, 6e-3  # short, soft sequences suit descent best
DECAY = 0.05  # of the weights, in AdamW
HEADS, RANK = 14, 32  # two of the heads are spare
QUERIES, STEPS = 21_000, 6_000


def output_error(model, oracle):
    X = SIZE * np.random.default_rng(1).standard_normal((1000, LENGTH, model.dim))
    return float(np.linalg.norm(model(X) - oracle(X)) / np.linalg.norm(oracle(X)))


def distil(oracle, queries, steps):
    """Adam on the heads' factors, with a one-cycle rate. It is told the rank."""
    torch.manual_seed(0)
    X, d = SIZE * torch.randn(queries, LENGTH, oracle.dim), oracle.dim
    answers = torch.tensor(oracle(X.numpy())).float()
    q, k, v = (torch.nn.Linear(d, HEADS * RANK) for _ in range(3))
    parts = torch.nn.ModuleList([q, k, v, o := torch.nn.Linear(HEADS * RANK, d)])
    adam = torch.optim.AdamW(parts.parameters(), betas=(0.9, 0.99), weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, RATE, steps)
    for rows in torch.randint(queries, (steps, BATCH)):
        x = X[rows]
        # Only the last output is needed, so the keys and values are applied once a sequence.
        K, V = (part.weight.view(HEADS, RANK, d) for part in (k, v))
        keys = torch.einsum("bhr,hrd->bhd", q(x[:, -1]).view(-1, HEADS, RANK), K)
        means = (keys @ x.mT / RANK**0.5).softmax(-1) @ x
        predicted = o(torch.einsum("bhd,hrd->bhr", means, V).flatten(1) + v.bias)
        adam.zero_grad()
        torch.nn.functional.mse_loss(predicted, answers[rows]).backward()
        adam.step()
        schedule.step()
    biases = {"q_bias": q.bias, "v_bias": v.bias, "o_bias": o.bias}
    return headwise.Attention.from_qkv(*(x.weight for x in parts), HEADS, **biases)


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


if __name__ == "__main__":
    header = "Queries", "CPU seconds", "Median W", "Worst W", "Output error"
    table = Table("Layer 0 of", "Method", *header)

    def show(name, method, queries, model, seconds, truth):
        errors = [match.W for match in headwise.compare(model, truth).matched]
        figures = np.median(errors), max(errors), output_error(model, truth)
        table.row(name, method, queries, f"{seconds:.0f}", *figures)

    if sys.argv[1:] != ["scalar"]:
        oracle, truth = headwise.from_pretrained(MINILM), headwise.read_weights(MINILM)
        result, ours = timed(lambda: headwise.recover(oracle, rng=0, progress=False))
        show("MiniLM", "Separation", result.queries, result.model, ours, truth)
        student, seconds = timed(distil, oracle, result.queries, STEPS)
        show("MiniLM", "Adam, at equal queries", result.queries, student, seconds, truth)
        for name, steps in (("at equal time", int(STEPS * ours / seconds)), ("with more", STEPS)):
            show("MiniLM", f"Adam, {name}", QUERIES, *timed(distil, oracle, QUERIES, steps), truth)

    if sys.argv[1:] != ["adam"]:
        # The weights answer for the module, which would compute every position and every output.
        truth = headwise.read_weights(GPT2, readout=np.random.default_rng(0).standard_normal(768))
        result, seconds = timed(lambda: headwise.recover(Meter(truth), 768, rng=0, progress=False))
        show("GPT-2", "Scalar read-out, float64", result.queries, result.model, seconds, truth)
