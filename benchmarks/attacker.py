"""A plain attacker who knows the architecture. It shares no code with headwise."""

import torch
from torch import nn

STEPS, TOKENS, ORDINARY = 6000, 512, 8


def best_copy_error(make, target, dim, defences, last):
    """The least copy error from short, middling and long sequences, within the defences."""
    seen = slice(-1 if last else 0, None)
    judge = referee(target, dim, seen)
    errors = []
    for length in (ORDINARY, 64, 256) if "max_queries" in defences else (ORDINARY,):
        count = defences.get("max_queries") or defences["max_tokens"] // length
        X = torch.randn(count, length, dim)
        with torch.no_grad():
            Y = target(X)[:, seen]
        errors.append(imitate(make(), X, Y + defences.get("noise", 0) * torch.randn_like(Y), judge))
    return min(errors)


def imitate(student, X, Y, judge):
    """Adam on a one-cycle schedule. The attacker is granted the best moment to stop."""
    adam = torch.optim.Adam(student.eval().parameters(), betas=(0.9, 0.99))
    rates = torch.optim.lr_scheduler.OneCycleLR(
        adam, 1e-2, total_steps=STEPS, pct_start=0.05, cycle_momentum=False
    )
    errors = []
    for step in range(1, STEPS + 1):
        rows = torch.randperm(len(X))[: TOKENS // X.shape[1]]
        adam.zero_grad()
        (student(X[rows])[:, -Y.shape[1] :] - Y[rows]).square().mean().backward()
        adam.step()
        rates.step()
        if step % 200 == 0:
            errors.append(judge(student))
    return min(errors)


@torch.no_grad()
def referee(target, dim, seen):
    """The copy error on fresh inputs: a share of what the best affine map of each token misses."""
    X = torch.randn(1000, ORDINARY, dim)
    A = nn.functional.pad(X[:, seen].flatten(0, 1), (0, 1), value=1).double()
    Y = target(X)[:, seen].flatten(0, 1).double()
    missed = (Y - A @ torch.linalg.lstsq(A, Y).solution).norm()
    return torch.no_grad()(lambda copy: float((copy(X)[:, seen].flatten(0, 1) - Y).norm() / missed))
