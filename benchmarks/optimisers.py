"""Optimisers for imitation: each one's copy error at its best learning rate, in the same steps."""

import sys
import time
from functools import partial

import numpy as np
import torch
from attacker import referee
from harness import Table, in_parallel
from split_points import drawn

import headwise
from headwise.adapters.students import blank_of
from headwise.imitation import student
from headwise.imitation.soap import Soap

STEPS, QUERIES = 1000, 1000
TARGETS = "A pre-norm block", "Two blocks", "A block, a norm and a linear head"


class Muon:
    """torch's Muon for the matrices, and Adam for the rest."""

    def __init__(self, weights, lr):
        self.parts = [
            torch.optim.Muon([x for x in weights if x.ndim == 2], lr),
            torch.optim.Adam([x for x in weights if x.ndim != 2], lr),
        ]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self):
        for part in self.parts:
            part.step()


OPTIMISERS = {"Adam": partial(torch.optim.Adam, betas=(0.9, 0.99)), "Muon": Muon, "SOAP": Soap}


def trained(target, optimiser, rate):
    module, rng = drawn(target, 0), np.random.default_rng(0)
    oracle = headwise.from_torch(module, dim=32).every_position()
    X = rng.standard_normal((QUERIES, 8, 32)) * 0.25 ** rng.random((QUERIES, 1, 1))
    blank = blank_of(oracle, torch.device("cpu"), X[:2])
    student.RATE, began = rate, time.process_time()
    pupil = student.Student(blank.forward, blank.weights)
    pupil.train(X, oracle(X), STEPS, rng, float, OPTIMISERS[optimiser])
    return referee(module, 32, slice(None))(blank.forward), time.process_time() - began


if __name__ == "__main__":
    table = Table("Optimiser", *TARGETS, "Time, as a ratio to Adam's")
    seconds = {}
    for name in OPTIMISERS:
        cases = [(target, name, rate) for target in TARGETS for rate in (0.005, 0.02, 0.06)]
        errors, times = np.reshape(in_parallel(trained, cases), (len(TARGETS), -1, 2)).T
        seconds[name] = times.sum()
        table.row(name, *errors.min(axis=0), f"{seconds[name] / seconds['Adam']:.1f}")
    sys.exit(Table.missed)
