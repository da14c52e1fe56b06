"""A sweep's other axes: the user's layers, ranks, forms and budgets; and its fairness."""

from io import BytesIO

import numpy as np
import pytest

from headwise import Attention, Imitation, Interpolation, Isolation, Sweep, Transformer, sweep
from headwise.paper import experiments


def test_the_papers_method_does_as_well_as_in_reproduce():
    found = sweep(Interpolation(direct=True), sizes="3x4", precisions="binary64", trials=24)
    papers = experiments.run((3, 4), 24, 0, Interpolation(direct=True, t=1), "binary64")
    assert isinstance(found, Sweep)
    assert papers.successes >= 5
    assert abs(papers.returned - papers.successes) <= 1
    assert abs(sum(row.success for row in found.rows) - papers.successes) <= 3


def test_own_layers_are_models_files_or_functions(tmp_path):
    def drawn(rng):
        made.append(Attention.random(3, 1, rng=rng))
        return made[-1]

    def spy(problem):
        seen.append(problem.ask(np.ones((1, 2, problem.dim)))[0])
        return Isolation().learn(problem)

    made, seen, base = [], [], Attention.random(2, 2, rng=0)
    (model := Attention(base.W, base.v, skip=[1, 2], offset=3)).save(path := tmp_path / "a.file")
    rows = sweep(spy, layers=[model, path, drawn], trials=2).rows
    assert [x.kind for x in rows[::2]] == ["layer 0", str(path), "drawn"]
    assert [(x.dim, x.heads, x.success) for x in rows] == [(2, 2, True)] * 4 + [(3, 1, True)] * 2
    assert np.allclose(seen, [x(np.ones((1, 2, x.dim)))[0] for x in [model] * 4 + made])
    assert seen[4] != seen[5]


def test_a_layer_named_as_a_hard_kind_is_not_one_and_a_transformer_is_a_layer():
    layers = {
        "clips at 2": Attention.random(2, 1, rng=0),
        "$\\x": Transformer(
            *map(np.random.default_rng(0).standard_normal, [(1, 3, 3), (4, 1, 3), 4])
        ),
    }
    found = sweep(layers=layers, trials=1)
    assert [(x.form, x.success) for x in found.rows] == [("bare", True), ("transformer", True)]
    found.plot().savefig(BytesIO())
    sweep(lambda x: limits.append(x.max_norm), layers=layers, trials=(limits := []) or 1)
    assert limits[0] is None


def test_a_rank_is_drawn_and_told():
    rows = sweep(Interpolation, sizes="6x2", ranks=[1, None], precisions=60, trials=1).rows
    assert [(x.rank, x.success) for x in rows] == [(1, True), (None, True)]
    assert [x.learning_queries for x in rows] == [4 * (24 - 2 - 1) + 1, 4 * 2 * 36 - 4 + 1]


def test_each_form_is_recovered_and_shown():
    found = sweep(sizes="12x2", forms="bare,norm,rotary,block", ranks=4, outputs=12, trials=1)
    assert [x.success for x in found.rows] == [True] * 4
    assert [line.split()[2:4] for line in str(found).splitlines()[1:5]] == [
        [form, "4"] for form in ("bare", "norm", "rotary", "block")
    ]
    seen = []
    sweep(lambda x: seen.append(x.outline()), sizes="12x2", forms="norm,rotary,block", trials=1)
    assert [x.outputs for x in seen] == [1, 12, 12]
    assert seen[0].max_norm < 12**0.5
    assert [x.obstacle for x in seen[1:]] == ["rotary positions", "a block's feed-forward network"]


def test_budgets_are_an_axis_and_the_plot_shows_error_against_them():
    budgets, methods = [100, 500, 3000], [Imitation(steps=200), "isolation"]
    found = sweep(methods, sizes="2x1", precisions="float32", max_queries=budgets, trials=1)
    assert all(x.queries <= x.max_queries for x in found.rows)
    none, few, many = found.rows[::2]
    assert (none.success, many.success) == (False, True)
    assert many.learning_queries > 2400
    assert many.error < 1e-5
    (axes,) = found.plot().axes
    assert list(axes.lines[0].get_xdata()) == budgets
    assert list(axes.lines[0].get_ydata()[1:]) == [few.error, many.error]


@pytest.mark.parametrize("form", ["norm", "rotary"])
def test_imitation_learns_other_forms(form):
    (row,) = sweep(Imitation(200), sizes="4x1", forms=form, ranks=2, outputs=4, trials=1).rows
    assert row.success


def test_imitation_says_what_it_cannot_take():
    (row,) = sweep("imitation", sizes="2x1", trials=1, tell_heads=False).rows
    assert "it must be told the head count" in row.failure
