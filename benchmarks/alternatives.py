"""What else a user might try: distillation, and a scalar read-out (alone, given `scalar`)."""

import sys

import numpy as np
import torch
from harness import MINILM, Meter, Table, worst_errors

import headwise

GPT2 = "openai-community/gpt2"
LENGTH, BATCH, EPOCHS, RATES = 9, 128, 25, (1e-3, 4e-3)


def output_error(model, oracle):
    X = np.random.default_rng(1).standard_normal((1000, LENGTH, oracle.dim))
    return float(np.linalg.norm(model(X) - oracle(X)) / np.linalg.norm(oracle(X)))


def distil(oracle, queries, rate):
    """Adam with a one-cycle rate, on standard normal sequences as long as the learner's longest."""
    torch.manual_seed(0)
    X = torch.randn(queries, LENGTH, oracle.dim)
    answers = torch.tensor(oracle(X.numpy())).float()
    student = torch.nn.MultiheadAttention(oracle.dim, 12, batch_first=True)
    adam = torch.optim.Adam(student.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, EPOCHS * (queries // BATCH + 1))
    for _ in range(EPOCHS):
        for rows in torch.randperm(queries).split(BATCH):
            x = X[rows]
            predicted = student(x[:, -1:], x, x, need_weights=False)[0][:, 0]
            adam.zero_grad()
            torch.nn.functional.mse_loss(predicted, answers[rows]).backward()
            adam.step()
            schedule.step()
    return headwise.read_weights(student)


if __name__ == "__main__":
    table = Table("Layer 0 of", "Method", "Queries", "W", "v", "Query bias", "Output error")

    def show(name, method, queries, model, oracle, truth):
        table.row(name, method, queries, *worst_errors(model, truth), output_error(model, oracle))

    if sys.argv[1:] != ["scalar"]:
        oracle, truth = headwise.from_pretrained(MINILM), headwise.read_weights(MINILM)
        queries = headwise.recover(Meter(oracle), oracle.dim, rng=0, progress=False).queries
        for rate in RATES:
            student = distil(oracle, queries, rate)
            show("MiniLM", f"Adam, rate {rate}", queries, student, oracle, truth)

    # The weights answer for the module, which would compute every position and every output.
    truth = headwise.read_weights(GPT2, readout=np.random.default_rng(0).standard_normal(768))
    result = headwise.recover(Meter(truth), truth.dim, rng=0, progress=False)
    show("GPT-2", "Scalar read-out, float64", result.queries, result.model, truth, truth)
