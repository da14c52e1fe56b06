"""Saving models with norms, rotary positions and caveats."""

import hashlib
import json

import numpy as np
import pytest
from oracles import DATA, NORMS, changed, deployed
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from headwise import FormatError, distance, load


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def rewrite(path, about=(), tensors=(), **header):
    """Change a file's contents, and give it the checksum that docs/format.md describes."""
    header = metadata(path) | header
    header["model"] = json.dumps(json.loads(header["model"]) | dict(about))
    arrays = load_file(path) | dict(tensors)
    arrays = {name: x.copy() for name, x in sorted(arrays.items()) if x is not None}
    digest = hashlib.sha256(header["model"].encode())
    for name, x in arrays.items():
        digest.update(f"{name}:{','.join(map(str, x.shape))}:".encode() + x.tobytes())
    save_file(arrays, path, header | {"sha256": digest.hexdigest()})


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_round_trip_is_exact(path, norm, rotary):
    model = deployed(0, norm, rotary)
    model.save(path)
    loaded, first = load(path), metadata(path)
    assert first["version"] == ("3" if norm or rotary else "1")
    for name in "W", "query_bias", "v", "skip", "offset", "angles":
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    np.testing.assert_equal(norm and vars(loaded.norm), norm and vars(model.norm))
    assert distance(loaded, model) == 0
    loaded.save(path)
    assert metadata(path) == first


@pytest.mark.parametrize(("mark", "version"), [("of_block", "3"), ("at_position_zero", "1")])
def test_caveats_are_saved(path, mark, version):
    model = changed(deployed(rotary=False), **{mark: True})
    model.save(path)
    assert (load(path).caveats, len(model.caveats)) == (model.caveats, 1)
    assert metadata(path)["version"] == version


def test_version_3_opens():
    model = load(DATA / "attention-v3.safetensors")
    assert (model.W.tolist(), model.query_bias.tolist()) == ([[[1, -2], [3, -4]]], [[2.5, 7]])
    assert (model.v.tolist(), model.angles[0].tolist()) == ([[[1, 2], [3, -1]]], [0.5])
    assert (model.norm.kind, model.norm.where, model.norm.eps) == ("rms", "before", 1e-6)
    assert "feed-forward" in model.caveats[0]
    x, q = X = np.array([[1.0, -1], [-1, -1]])  # which the norm all but leaves alone
    c, s = np.cos(0.5), np.sin(0.5)
    key, query = np.array([[1, 2], [3, 4], [0.5, -1]]), np.array([1, 1.25])
    weights = np.exp([[*x, 1] @ key @ [[c, -s], [s, c]] @ query, [*q, 1] @ key @ query])
    np.testing.assert_allclose(model([X])[0], q + weights @ X @ model.v[0] / weights.sum(), 1e-5)


def test_version_4_opens():
    model = load(DATA / "attention-v4.safetensors")
    assert (model.W.tolist(), model.v.tolist()) == ([[[0]]], [[2]])
    assert model([[[1.0], [2.0]]]) == [3]
    with pytest.raises(ValueError, match="past 2 tokens"):
        model(np.ones((1, 3, 1)))


def test_a_recovery_note_needs_no_checked_length(path):
    deployed().save(path)
    rewrite(path, {"notes": {"recovery": {"error": 0, "uncertainty": [0, 0]}}})
    assert distance(load(path), deployed()) == 0


@pytest.mark.parametrize(
    "damage",
    [
        {"version": "1"},
        {"about": {"norm": None}},
        {"about": {"norm": {"kind": "batch", "where": "after", "eps": 0}}},
        {"about": {"norm": {"kind": "rms", "where": "before", "eps": 0}}},
        {"about": {"norm": {"kind": "rms", "where": "after", "eps": -1}}},
        {"about": {"norm": {"kind": "rms", "where": "after", "eps": "small"}}},
        {"about": {"norm": {"kind": "rms", "where": "after", "eps": 10**400}}},
        {"about": {"norm": {"kind": "rms", "where": "after"}}},
        {"about": {"of_block": "yes"}},
        {"about": {"max_length": 9}},
        {"version": "4", "about": {"max_length": 0}},
        {"about": {"at_position_zero": True}},
        {
            "about": {
                "notes": {"recovery": {"error": 0, "uncertainty": [0, 0], "checked_length": 0}}
            }
        },
        {"tensors": {"norm.gain": None}},
        {"tensors": {"norm.bias": np.zeros(7)}},
        {"tensors": {"heads.0.angles": np.zeros(3)}},
        {"tensors": {"heads.0.angles": np.zeros((2, 1))}},
        {"tensors": {"heads.0.angles": np.array([1, np.nan])}},
        {"tensors": {"heads.0.angles": None}},
        {"tensors": {"heads.1.key": np.zeros((8, 4))}},
        {"tensors": {"heads.1.query_bias": np.zeros(8)}},
    ],
)
def test_damaged_contents_are_refused(path, damage):
    deployed(0, ("rms", "after")).save(path)
    rewrite(path, **damage)
    with pytest.raises(FormatError, match="does not hold a valid model"):
        load(path)
