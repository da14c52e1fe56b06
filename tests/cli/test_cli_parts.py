"""The command line on sublayers, blocks and rotary layers."""

from dataclasses import replace

import pytest
from commands import run, run_json
from hosts import saved

from headwise import read_weights
from headwise.models.files import write
from headwise.models.kinds import read_stored

SCRIPT = """
import torch
torch.manual_seed(0)
block = torch.nn.TransformerEncoderLayer(8, 2, 4, norm_first=True)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_layer_at_position_zero_agrees_with_its_weights_there():
    saved("llama", "host")
    run("recover host --positions zero --dtype float64 --layer 1 --seed 0 -o out")
    text = run("compare out host").stdout
    assert "The models agree." not in text
    assert "agree, within these limits" in text
    assert "position 0" in text
    assert "position 0" in run_json("compare host out")["caveats"][0]
    run("compare out host --layer 0", 1)

    # The first release kept only the layer's number, and could run no other positions.
    stored = read_stored("out")
    notes = {name: stored.notes[name] for name in ("layer", "recovery")}
    write("old", replace(stored, layer=replace(stored.layer, at_position_zero=False), notes=notes))
    assert "position 0" in run("compare old host").stdout


@pytest.mark.parametrize(
    ("kind", "part"), [("bert", "sublayer"), ("gpt_neox", "sublayer"), ("gpt2", "block")]
)
def test_compare_finds_the_part_from_the_model(kind, part):
    saved(kind, "host")
    read_weights("host", 1, part=part).save("out")
    data = run_json("compare out host --layer 1")
    assert bool(data["caveats"]) == (part == "block")
    assert ("distances up to 255" in run("compare out host", 1).stdout) == (kind == "gpt_neox")
    assert "norm" in run("compare out host --layer 1 --part attention", 1).stdout.lower()


def test_a_part_of_a_block_in_a_script(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    data = run_json("recover mine.py:block --part attention --dtype float64 --seed 0 -o out")
    assert (data["model"]["heads"], data["norm"], data["caveats"]) == (2, None, [])
    assert "The models agree." in run("compare out mine.py:block").stdout
    assert "feed-forward" in run("compare out mine.py:block --part block", 1).stdout


@pytest.mark.parametrize("command", ["recover host", "audit host", "compare host host"])
def test_a_bad_part(command):
    assert "part must be one of" in run(f"{command} --part mlp", 2).stderr


def test_parts_that_cannot_be_had():
    saved("bert", "host")
    assert "--part sublayer" in run("compare host host --part block", 2).stderr
    read_weights("host").save("out")
    assert "--part, --dtype" in run("recover out --part sublayer", 2).stderr


@pytest.mark.parametrize("flag", ["--block", "--part block"])
def test_a_whole_block_is_recovered_and_compared_with_its_checkpoint(flag):
    saved("gpt2", "host", hidden_size=32, num_attention_heads=2)
    data = run_json(f"recover host --layer 1 {flag} --dtype float64 --seed 0 -o out")
    assert (data["model"]["heads"], data["norm"]["where"]) == (2, "before")
    assert "feed-forward" in data["caveats"][0]
    assert "feed-forward" in run("compare out host").stdout
    assert "--block" in run(f"recover host {flag} --labels", 2).stderr
