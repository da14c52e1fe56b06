import os
import stat
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from oracles import DATA, weights
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from headwise import Attention, FormatError, distance, load


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    Attention.random(3, 2, rng=0).save(path)
    return path


@pytest.mark.parametrize("outputs", [None, 1, 4])
@pytest.mark.parametrize("heads", [0, 3])
def test_round_trip_is_exact(path, heads, outputs):
    parts = weights(5, heads, 0, outputs, extras=True)
    parts["W"] = np.asfortranarray(parts["W"])
    Attention(**parts).save(path)
    for name, value in parts.items():
        np.testing.assert_array_equal(getattr(load(path), name), value, strict=True)


def test_low_rank_heads_are_stored_as_factors(path):
    model = Attention.random(100, 2, rank=2, rng=0)
    model.save(path)
    assert path.stat().st_size < model.W.nbytes / 10
    assert distance(load(path), model) == 0


def test_version_1_opens():
    model = load(DATA / "attention-v1.safetensors")
    assert model.W.tolist() == [[[1, 2], [3, 4]], [[5, 10], [6, 12]]]
    assert model.v.tolist() == [[0.5, -1], [2, 0.25]]
    assert model.query_bias.tolist() == [[0, 1], [-1, 0]]
    assert (model.skip.tolist(), model.offset) == ([7, 8], 9)


def test_every_truncation_is_refused(path):
    content = path.read_bytes()
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        with pytest.raises(FormatError, match="truncated"):
            load(path)


def test_no_changed_byte_gives_another_model(path):
    content, model = path.read_bytes(), load(path)
    refused = 0
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        try:
            assert distance(load(path), model) == 0
        except FormatError:
            refused += 1
    assert refused > 0.9 * len(content)


def test_a_foreign_file_is_refused(path):
    safetensors.torch.save_file({"weight": torch.ones(2, dtype=torch.bfloat16)}, path)
    with pytest.raises(FormatError, match="not a headwise model"):
        load(path)


def test_a_newer_file_is_refused(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file({k: v.copy() for k, v in load_file(path).items()}, path, metadata | {"version": "99"})
    with pytest.raises(FormatError, match=r"version 99.*Upgrade"):
        load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        Attention.random(4, 4).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs modes, links and named pipes")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444])
def test_saving_keeps_permissions_and_links(path, mode):
    path.chmod(mode)
    (link := path.with_name("link")).symlink_to(path)
    Attention.random(5, 1).save(link)
    assert (load(path).dim, stat.S_IMODE(path.stat().st_mode)) == (5, mode)
    assert link.is_symlink()


@posix
def test_saving_never_replaces_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for name in (pipe, link):
        with pytest.raises(OSError, match="pipe or socket"):
            Attention.random(3, 1).save(name)
    assert pipe.is_fifo()
    assert sorted(tmp_path.iterdir()) == [link, pipe]
