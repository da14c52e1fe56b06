"""Audits: the defaults, every split point, an independent attack on "stopped", and Pythia-14m.

The first argument names a folder for the reports. Any others choose among the PARTS by name.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from attacker import best_copy_error
from harness import Table, in_parallel
from split_points import MODULES, drawn, in_function

import headwise

QUIET = {"progress": False, "tell": len}
BLOCK = "A pre-norm block"
FINDINGS = "leaks", "stopped", "no conclusion"
# Each layer, whether it is hidden in a function, and which outputs are read.
LAYERS = [(name, False, "all") for name in MODULES] + [(BLOCK, True, "all"), (BLOCK, False, "last")]


def counts(findings):
    return [findings.count(finding) for finding in FINDINGS]


def defaults(folder):
    found = headwise.audit(drawn(BLOCK, 0), name="a pre-norm block", rng=0, **QUIET)
    found.save(folder / "defaults.html")
    table = Table("Setting", "Finding", "Method", "Copy error", "Queries")
    for row in found.rows:
        named = row.kind == "max_norm" or row.defences in ({"max_queries": 1000}, {"decimals": 1})
        met = row.finding == "leaks" if named else None
        table.row(row.setting, row.finding, row.method, row.copy_error, row.queries, met=met)
    Table("Queries", "Seconds").row(found.queries, round(found.seconds), met=found.seconds < 300)


def undefended(name, hidden, seed):
    module = drawn(name, seed)
    found = headwise.audit(
        in_function(module) if hidden else module, 32, block=False, noise=[], rng=seed, **QUIET
    )
    return found.verdict, found.rows[0].copy_error, found.rows[0].queries


def split_points(folder):
    table = Table("Target", "Leaks, of 3", "Worst copy error", "Most queries")
    for name, hidden in [*((name, False) for name in list(MODULES)[1:5]), (BLOCK, True)]:
        runs = in_parallel(undefended, [(name, hidden, seed) for seed in (1, 2, 3)])
        verdicts, errors, queries = zip(*runs, strict=True)
        leaks = verdicts.count("leaks")
        met = leaks == 3 and max(errors) <= 0.1
        table.row(name + ", in a function" * hidden, leaks, max(errors), max(queries), met=met)


def attacked(name, hidden, sees, seed):
    """Each row, with the independent attacker's copy error if the row is marked stopped."""
    module = drawn(name, seed)
    settings = {
        "max_queries": [5 if sees == "all" else 250],
        "max_tokens": [100],
        "combined": [{"noise": 3, "max_queries": 100}],
    }
    target = in_function(module) if hidden else module
    found = headwise.audit(target, 32, sees=sees, rng=seed, **settings, **QUIET)

    def attack(row):
        torch.manual_seed(1000 + seed)
        return best_copy_error(MODULES[name], module, 32, row.defences, sees == "last")

    return [(row, attack(row) if row.finding == "stopped" else None) for row in found.rows[1:]]


def stopped(folder):
    table = Table("Layer", "Setting", "Finding", "Our copy error", "The attacker's")
    cases = [(*layer, 10 + place) for place, layer in enumerate(LAYERS)]
    audits = in_parallel(attacked, cases)
    for (name, hidden, sees, _), rows in zip(cases, audits, strict=True):
        name += ", in a function" * hidden + ", last output" * (sees == "last")
        for row, error in rows:
            met = None if error is None else error >= 0.3
            ours, theirs = (x and f"{x:.2f}" for x in (row.copy_error, error))
            table.row(name, row.setting, row.finding, ours, theirs, met=met)
    table = Table("Defence", *map(str.capitalize, FINDINGS))
    for rows in zip(*audits, strict=True):
        findings = [row.finding for row, _ in rows]
        table.row(rows[0][0].kind, *counts(findings), met="stopped" in findings)


def control(folder):
    """The attacker is no straw man: with more queries, it gets a working copy."""
    error = best_copy_error(MODULES[BLOCK], drawn(BLOCK, 0), 32, {"max_tokens": 8000}, last=False)
    Table("Tokens", "The attacker's copy error").row(8000, error, met=error <= 0.1)


def pythia(folder):
    """The README's command, with the default settings, on the sentences of these docs."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    lines = re.findall(r"^[A-Z][a-z]+ .*", "".join(x.read_text("utf-8") for x in pages), re.M)
    (folder / "notes.txt").write_text("\n".join(lines), "utf-8")
    flags = "--layer 0:2 --part block --text notes.txt -o pythia.html --seed 0 --json"
    command = [sys.executable, "-m", "headwise", "audit", "EleutherAI/pythia-14m", *flags.split()]
    began = time.perf_counter()
    found = json.loads(
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    )
    minutes, error = (time.perf_counter() - began) / 60, found["rows"][0]["copy_error"]
    table = Table("Verdict", "Copy error", "Minutes", *map(str.capitalize, FINDINGS))
    findings = counts([row["finding"] for row in found["rows"]])
    table.row(found["verdict"], error, round(minutes), *findings, met=bool(error) and minutes < 30)


PARTS = {part.__name__: part for part in (defaults, pythia, split_points, control, stopped)}

if __name__ == "__main__":
    (folder := Path(sys.argv[1] if sys.argv[1:] else "reports")).mkdir(parents=True, exist_ok=True)
    for key in sys.argv[2:] or PARTS:
        PARTS[key](folder)
    sys.exit(Table.missed)
