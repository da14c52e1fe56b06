"""Comparing models with norms and rotary positions: all that answers show, and nothing else."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from mpmath import mpf
from oracles import NORMS, arguments, changed, deployed

from headwise import Attention, Norm, compare, distance, distinguish, equivalent
from headwise.models.agreement import agreement
from headwise.models.attention import unwrap
from headwise.models.plots import heads_figure


def agree(a, b, tol=None):
    return agreement(a._stored(), b._stored(), tol).same


def assert_same(a, b):
    found = compare(a, b)
    assert max(found.skip, found.offset, found.norm, *(m.error for m in found.matched)) < 1e-10
    assert not found.unmatched + found.differences
    assert distance(a, b) < 1e-9
    assert (equivalent(a, b), agree(a, b), distinguish(a, b)) == (True, True, None)


def assert_different(a, b):
    for x, y in (a, b), (b, a):
        assert (equivalent(x, y), agree(x, y)) == (False, False)
        assert distance(x, y) > 1e-7
    X = distinguish(a, b)[None]
    assert np.linalg.norm(a(X) - b(X)) > 1e-7


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("norm", NORMS)
def test_other_factors_and_angles_of_one_function_agree(norm, seed):
    given, rng = arguments(seed, norm), np.random.default_rng(seed)
    # Swap the heads and each head's planes, mirror the planes, and rescale them.
    scales = np.repeat(rng.uniform(0.5, 2, (2, 1, 2)), 2, axis=1).ravel()
    other = given | {"angles": 2 * np.pi - given["angles"][::-1], "o": given["o"][:, ::-1]}
    for name, factor in ("q", scales), ("k", 1 / scales), ("v", 1):
        other[name] = (factor * given[name][::-1].T).T
        other[f"{name}_bias"] = factor * given[f"{name}_bias"][::-1]
    a, b = Attention.from_qkv(**given), Attention.from_qkv(**other)
    X = rng.normal(size=(5, 20, 8))
    np.testing.assert_allclose(a(X), b(X), atol=1e-9)
    assert_same(a, b)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_gain_before_may_move_into_the_weights(kind):
    given = arguments(1, (kind, "before"))
    gain, bias = given["norm"].gain, given["norm"].bias
    moved = {name: given[name] * gain + (kind == "layer") for name in "qkv"}
    moved |= {f"{name}_bias": given[f"{name}_bias"] + given[name] @ bias for name in "qkv"}
    other = given | moved | {"norm": Norm(kind, "before", 1e-3)}
    assert_same(Attention.from_qkv(**given), Attention.from_qkv(**other))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_norm_after_hides_its_inputs_scale_and_signs(kind, residual):
    a = deployed(2, (kind, "after"), rotary=False, residual=residual)
    signs = np.resize([1, -1], 8) if kind == "rms" else -1
    v, skip, offset = (3 * signs * x + (kind == "layer") for x in (a.v, a.skip, a.offset))
    norm = Norm(kind, "after", 9 * a.norm.eps, signs * a.norm.gain, a.norm.bias)
    b = Attention(a.W, v, query_bias=a.query_bias, skip=skip, offset=offset, norm=norm)
    assert_same(a, b)


def test_a_norm_that_no_head_sees_is_ignored():
    W, v = np.zeros((0, 2, 2)), np.zeros((0, 2))
    assert_same(Attention(W, v, skip=[1, 2], norm=Norm("rms")), Attention(W, v, skip=[1, 2]))


@pytest.mark.parametrize("norm", NORMS[1:])
def test_every_part_of_a_norm_counts(norm):
    model, given = deployed(3, norm), arguments(3, norm)["norm"]
    for change in {"eps": 2e-3}, {"gain": 1.001 * given.gain}, {"bias": given.bias + 1e-3}:
        other = Attention.from_qkv(**arguments(3) | {"norm": replace(given, **change)})
        assert_different(model, other)
    for other in (deployed(3, kind) for kind in NORMS if kind != norm):
        found = compare(model, other)
        assert (found.norm, distance(model, other)) == (np.inf, np.inf)
        assert found.differences[0].startswith("The norms differ")
        assert not agree(model, other, tol=100)
        assert not equivalent(model, other, tol=100)


def test_errors_are_the_worst_over_distances():
    a, b = deployed(angles=[0.7, 0.01001], k_bias=None), deployed(k_bias=None)
    assert_different(a, b)
    found = compare(a, b)
    assert {0, 1, 16, 255} <= set(found.distances)
    W = np.array([[m.at_distance(k).W for k in found.distances] for m in (a, b)])
    errors = np.linalg.norm(W[0] - W[1], axis=(2, 3)) / np.linalg.norm(W[1], axis=(2, 3))
    np.testing.assert_allclose([match.W for match in found.matched], errors.max(axis=0))
    worst = [compare(a, b, max_distance=k).matched[0].error for k in (0, 20, 255, 2047)]
    assert worst[0] == 0
    assert all(5 * near < far for near, far in pairwise(worst))


def test_the_key_bias_counts_only_where_it_rotates():
    given = arguments()["k_bias"]
    still = np.tile([0, 0, 1, 1], 2)
    a = deployed(angles=[0.7])
    assert_same(a, deployed(angles=[0.7], k_bias=given + still))
    b = deployed(angles=[0.7], k_bias=given + 1 - still)
    assert_different(a, b)
    match = compare(a, b).matched[0]
    assert match.W == match.query_bias == 0 < 0.01 < min(match.key_bias, match.error)


def test_a_rotary_model_is_not_a_plain_one():
    plain = deployed(rotary=False)
    assert_same(deployed(angles=[0, 0]), plain)
    assert_different(deployed(), plain)
    slow = deployed(angles=[1e-9])
    assert compare(plain, slow).differences == ("B has rotary positions, and A has none.",)
    assert not agree(plain, slow, tol=100)


def test_a_high_precision_model_differs_from_a_rotary_one():
    rotary = deployed()
    precise = Attention(rotary.W * mpf(1), rotary.v)
    assert compare(precise, rotary).differences
    assert distinguish(precise, rotary).shape[1] == 8


def test_a_model_seen_at_position_zero_is_compared_there_and_says_so():
    marked = changed(deployed(rotary=False), at_position_zero=True)
    assert_same(marked, deployed())
    assert_same(deployed(), marked)
    found = compare(deployed(), marked)
    assert (found.distances, found.caveats) == ((0,), marked.caveats)
    assert "holds only there" in marked.caveats[0] in repr(marked.canonical())
    assert not agree(marked, deployed(1))
    with pytest.raises(ValueError, match="Nothing is known of distance 3"):
        marked.at_distance(3)


def test_a_blocks_offset_is_not_compared():
    model, shifted = (deployed(0, ("rms", "before"), o_bias=np.full(8, x)) for x in (0, 1))
    assert_different(model, shifted)
    block = changed(shifted, of_block=True)
    assert_same(block, model)
    assert_same(model, block)
    assert "feed-forward network" in compare(model, block).caveats[0] in repr(block)
    assert not agree(block, deployed(0, ("rms", "before"), residual=False))


def test_heads_merge_only_if_equal_at_every_distance():
    model = deployed()
    first, slower = unwrap(model).heads[0], unwrap(deployed(angles=[0.7, 0.005])).heads[0]
    twice, pair = (changed(model, heads=(first, second)) for second in (first, slower))
    assert (twice.canonical().heads, pair.canonical(1e-3).heads) == (1, 2)
    assert pair.at_distance(0).canonical().heads == 1
    assert_same(twice, twice.canonical())
    (lone,) = compare(pair, twice).unmatched
    assert lone.effect > 1e-2


def test_a_recovery_is_held_to_the_length_that_was_checked():
    found, truth = deployed(angles=[0.7, 0.01001])._stored(), deployed()._stored()

    def same(length):
        notes = {"recovery": {"uncertainty": [1e-4] * 2, "error": 0, "checked_length": length}}
        return agreement(replace(found, notes=notes), truth).same

    assert (same(17), same(1024)) == (True, False)


def test_the_plot_shows_angles_norm_and_caveats():
    model = changed(deployed(0, ("rms", "before"), angles=[0.01, -0.7]), of_block=True)
    figure = heads_figure(model, np.zeros(2), deployed(angles=[0, 0]))
    panels = [axes for axes in figure.axes if axes.get_title() == "Rotary angles"]
    np.testing.assert_allclose([x.lines[0].get_ydata() for x in panels], [[0.7, 0.01]] * 2)
    title = figure.get_suptitle().replace("\n", " ")
    assert "RMSNorm before" in title
    assert model.caveats[0] in title
    assert figure._repr_png_().startswith(b"\x89PNG")
