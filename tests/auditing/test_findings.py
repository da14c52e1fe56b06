"""What leaks to imitation, and what has earned the word "stopped"."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import Page
from oracles import Counted
from torch import nn

from headwise import OracleError, audit, extras, from_torch
from headwise.auditing import running
from headwise.auditing.attacks import Imitator
from headwise.auditing.exact import Exact
from headwise.auditing.referee import Ordinary, Referee
from headwise.auditing.target import Target

D = 12


def block(norm_first=True, dim=D):
    torch.manual_seed(0)
    options = {"batch_first": True, "norm_first": norm_first}
    return nn.TransformerEncoderLayer(dim, 2, 2 * dim, 0.0, "gelu", **options).eval()


def function(module):
    return lambda X: module(torch.tensor(X).float()).detach().numpy()


def quiet(target, dim=D, **options):
    return audit(target, dim, **{"rng": 0, "tell": len} | options)


def test_a_norm_limit_a_budget_and_rounding_all_fall_to_imitation(tmp_path):
    reports, module = [], block()
    together = {"max_norm": 14, "max_queries": 1000, "decimals": 1}
    found = quiet(module, combined=[together], progress=reports.append)
    _, row = found.rows
    assert (row.finding, row.method, found.recommended) == ("leaks", "imitation", ())
    assert row.copy_error <= 0.1
    assert row.queries <= 1000
    assert row.largest_norm <= 14
    assert row.curve[-1] == (row.queries, row.copy_error)
    assert found.parameters == sum(x.numel() for x in module.parameters())
    assert "no defence that we tried" in str(found).splitlines()[0]
    assert {x.trained for x in reports if x.stage == "imitate"} >= {0, 0.5, 1}
    found.save(path := tmp_path / "report.html")
    text = Page(path.read_text(encoding="utf-8")).text
    assert row.sentence in text
    assert f"for {found.parameters:,} parameters" in text
    assert "not recovered" not in (text + str(found)).lower()


@pytest.mark.parametrize("as_function", [False, True])
def test_imitation_alone_gives_the_verdict_on_a_post_norm_block(as_function):
    module = block(norm_first=False)
    found = quiet(function(module) if as_function else module, decimals=[])
    assert (found.verdict, found.rows[0].outcome) == ("leaks", "not attempted")
    assert found.rows[0].copy_error <= 0.1
    assert ("was guessed" in " ".join(found.notes())) == as_function
    # Only the true weights can say that the copy has the heads.
    assert found.heads == (None if as_function else 2)
    assert (found.rows[0].closest_error is None) == as_function
    assert as_function or found.rows[0].closest_error < 0.5


def test_the_copy_error_is_relative_to_the_best_affine_map():
    rng = np.random.default_rng(0)
    ordinary, A = Ordinary(np.zeros((1, 8, 4)), 1.0), rng.standard_normal((4, 4))
    target = Target(lambda X: 50 * X @ A + X**2, ordinary.draw(2, 8, rng), None, 0)
    referee = Referee(target, ordinary, rng)
    assert referee.copy_error(lambda X: 50 * X @ A + 1) == pytest.approx(1, abs=0.05)
    shifted = referee.copy_error(lambda X: 50 * X @ A + X**2 + 0.1)
    assert shifted == pytest.approx(0.1 / math.sqrt(2), rel=0.05)  # X² has a variance of 2


def test_a_budget_of_one_query_stops_us_on_the_longest_sequence_that_the_target_takes():
    class Short(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.shape[1] <= 20 else 1 / 0

    found = quiet(Short(block()), max_queries=[1])
    _, row = found.rows
    assert (row.finding, row.queries, row.tokens, row.numbers) == ("stopped", 1, 20, 20 * D)
    assert row.copy_error >= 0.5
    assert (found.recommended, found.headline) == ((row,), "This layer leaks its weights.")


def test_large_inputs_beat_noise_on_a_layer_with_no_norm():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 4, bias=False))
    _, row = quiet(module, 4, combined=[{"noise": 30, "max_queries": 200}]).rows
    assert row.finding != "stopped"
    assert row.largest_norm > 1000


@pytest.mark.parametrize("answers", [np.zeros_like, lambda X: 2 * X + 1])
def test_an_oracle_with_nothing_to_hide_stops_nothing(answers):
    found = quiet(answers, 3, max_queries=[5, 100_000])
    assert (found.verdict, found.recommended) == ("no conclusion", ())
    assert all("nothing to copy" in row.reason for row in found.rows)


def test_without_torch_the_audit_names_the_extra_and_stops_nothing(monkeypatch):
    counted = Counted(from_torch(block()))
    for module in (extras, running):
        monkeypatch.setattr(module, "installed", lambda name: name != "torch")
    found = quiet(counted, max_queries=[3], max_norm=[14])
    assert [row.finding for row in found.rows] == ["leaks", "no conclusion", "no conclusion"]
    assert found.rows[1].reason == "imitation did not run"
    assert '".[audit]"' in str(found)
    with pytest.raises(ModuleNotFoundError, match="audit"):
        quiet(counted, device="cpu")


@pytest.fixture
def scripted(monkeypatch):
    """Audit a block, while every training under a defence ends with the next of some errors."""

    def found(errors, target=None, undefended=0.01, heads=(), **options):
        def train(self, attack, X, Y, steps, rng, report):
            plain = not settings[-1].defences
            error = undefended if plain else errors[min(len(attack.rounds), len(errors) - 1)]
            attack.rounds.append((len(X), steps, error))
            attack.head_errors = [] if plain else list(heads)

        def attack(self, setting, *arguments):
            settings.append(setting)
            return attacking(self, setting, *arguments)

        settings, attacking = [], Imitator.attack
        monkeypatch.setattr(Imitator, "_train", train)
        monkeypatch.setattr(Imitator, "attack", attack)
        monkeypatch.setattr(Exact, "run_whole", lambda *_: None)  # its copy is not scripted
        return quiet(target or block(), **options)

    return found


FEW = {"max_queries": [2]}
DROWNED = {"combined": [{"noise": 30, "max_queries": 300}]}


@pytest.mark.parametrize(
    ("errors", "options", "finding", "reason"),
    [
        ([0.9], FEW, "stopped", "no head was exposed"),
        ([0.9], {"max_tokens": [50]}, "stopped", "no head was exposed"),
        ([0.9], DROWNED, "stopped", "no head was exposed"),
        ([0.9, 0.09], FEW, "leaks", "working copy"),
        ([0.9], FEW | {"heads": [0.05, 0.7]}, "leaks", "exposed 1 head"),
        ([0.45], FEW, "no conclusion", "rough copy"),
        ([1, 0.9, 0.8, 0.7, 0.6], FEW, "no conclusion", "may still improve"),
        ([math.inf], FEW, "no conclusion", "diverged"),
        ([0.9], FEW | {"steps": 1000}, "no conclusion", "fewer than 2,000"),
        ([0.9], {"max_norm": [14]}, "no conclusion", "no budget"),
        ([0.9], {"noise": [30], "limit": 5000}, "no conclusion", "no budget"),
        ([0.9], {"max_queries": [300]}, "no conclusion", "may be enough"),
        ([0.9], DROWNED | {"limit": 200}, "no conclusion", "not spent"),
    ],
)
def test_each_condition_of_stopped(errors, options, finding, reason, scripted):
    _, row = scripted(errors, **options).rows
    assert row.finding == finding
    assert reason in row.reason


def test_a_defence_that_only_keeps_the_exact_methods_from_starting_has_not_stopped_them(scripted):
    found = scripted([0.9], sees="last", combined=[{"max_norm": 14, "max_queries": 100}])
    assert (found.rows[1].outcome, found.rows[1].finding) == ("not attempted", "no conclusion")
    assert "could not run" in found.rows[1].reason


def test_nothing_is_stopped_unless_the_target_leaks_with_no_defence(scripted):
    found = scripted([0.9], block(norm_first=False), undefended=0.3, **FEW)
    assert (found.verdict, found.rows[1].finding) == ("no conclusion", "no conclusion")
    assert "not shown to leak" in found.rows[1].reason
    assert "may well leak" in found.headline


def test_a_target_that_defeats_every_method_is_not_called_safe(scripted):
    found = scripted([0.9], block(norm_first=False), undefended=0.9, **FEW)
    assert (found.verdict, found.recommended) == ("not recovered", ())


def test_a_row_that_can_show_nothing_says_that_it_was_kept_short(scripted):
    _, row = scripted([0.9], block(norm_first=False), undefended=0.9, decimals=[3]).rows
    assert "kept short" in row.reason
    assert "within 500 steps" in row.detail


@pytest.mark.parametrize(("undefended", "finding"), [(0.01, "stopped"), (0.9, "no conclusion")])
def test_a_student_must_succeed_with_no_defence_though_an_exact_method_did(
    undefended, finding, scripted
):
    found = scripted([0.9], nn.MultiheadAttention(D, 2), undefended=undefended, **FEW)
    assert [row.finding for row in found.rows] == ["leaks", finding]
    assert found.rows[0].method == "isolation"


def test_a_copy_that_needs_no_answers_is_not_credited_to_them():
    module = nn.Sequential(nn.Linear(D, D), nn.LayerNorm(D))
    module[0].weight.data *= 1e-3
    module[0].register_forward_hook(lambda _, x, y: x[0] + y - module[0].bias)
    _, row = quiet(module, max_tokens=[1], steps=10, limit=100).rows
    assert "the architecture alone" in row.reason


def test_a_module_that_takes_the_batch_second_is_refused():
    with pytest.raises(OracleError, match="batch_first"):
        quiet(nn.Sequential(nn.TransformerEncoderLayer(D, 2, 8)))


def test_a_budget_is_spent_at_each_length_that_might_do_best(scripted):
    row = scripted([0.9], max_queries=[5]).rows[1]
    assert (row.finding, row.queries, row.tokens) == ("stopped", 5, 5 * 256)
    assert all(f"5 queries of {n} tokens" in row.detail for n in (8, 64, 128, 256))


def test_a_defence_that_ruins_the_outputs_is_no_comfort(scripted):
    found = scripted([0.9], **DROWNED)
    assert "while leaving its outputs usable" in found.headline
    assert "may ruin the model" in " ".join(found.advice())


def test_the_mildest_settings_that_held_are_recommended(scripted):
    found = scripted([0.9], max_queries=[1, 2], max_tokens=[50])
    assert [row.finding for row in found.rows] == ["leaks", *["stopped"] * 3]
    assert found.recommended == found.rows[2:]
    thin = replace(found, rows=(found.rows[0], replace(found.rows[2], closest_error=0.2)))
    assert "one head was only 20% off" in " ".join(thin.advice())


def test_a_harsher_setting_that_leaks_casts_doubt(scripted):
    errors = [0.9]

    def tell(line):
        errors[0] = 0.01 if line.startswith("At most 2") else errors[0]

    _, mild, harsh = scripted(errors, max_queries=[2, 1], tell=tell).rows
    assert (mild.finding, harsh.finding) == ("no conclusion", "leaks")
    assert "harsher setting leaked: at most 1 query" in mild.reason
