"""Every position's output, ranges of layers, and the activations of a user's texts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run, run_json
from hosts import KINDS, block_in, forward, saved, tiny
from oracles import MINILM, multihead
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerFast

from headwise import activations, audit, from_onnx, from_pretrained, from_torch
from headwise.adapters.weights import true_layers

WORDS = ["a", "b", "c", "d", "e", "f", "g", "h", "é"]
SHORT_WINDOW = {"mistral": {"sliding_window": 2}}


def entering_and_leaving(model, first, last):
    seen = {}
    block_in(model, first).register_forward_pre_hook(lambda _, x: seen.update(x=x[0].numpy()))
    block_in(model, last).register_forward_hook(lambda _, __, y: seen.update(y=y.numpy()))
    forward(model)
    return seen["x"], seen["y"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layers", [range(1, 2), range(1, 3)], ids=str)
def test_blocks_give_the_hosts_own_hidden_states(kind, layers, tmp_path):
    host = saved(kind, tmp_path, num_hidden_layers=3, **SHORT_WINDOW.get(kind, {}))
    X, Y = entering_and_leaving(host, layers[0], layers[-1])
    oracle = from_pretrained(tmp_path, layers, part="block", dtype="float64")
    assert oracle.every_position()(X) == pytest.approx(Y, abs=1e-5)
    assert oracle(X) == pytest.approx(Y[:, -1], abs=1e-5)
    heads = [host.config.num_attention_heads] * len(layers)
    assert [layer.heads for layer in true_layers(oracle)] == heads


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("part", ["attention", "sublayer", "block"])
def test_a_decoder_stays_causal_whatever_its_attention_kernel(kind, part):
    host = tiny(kind, attn_implementation="eager").double()
    oracle = from_torch(block_in(host, 0), part=part)
    X = np.random.default_rng(0).standard_normal((2, 5, 16))
    prefixes = np.stack([oracle(X[:, :n]) for n in range(1, 6)], axis=1)
    assert oracle.every_position()(X) == pytest.approx(prefixes)


@pytest.mark.parametrize("batch_first", [True, False])
def test_every_position_of_torchs_attention_along_a_read_out(batch_first):
    module, readout = multihead(8, 2, batch_first=batch_first).eval(), np.arange(8.0)
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    z = x.movedim(1, int(batch_first))
    wanted = module(z, z, z)[0].movedim(int(batch_first), 1).detach().numpy() @ readout
    found = from_torch(module, readout=readout).every_position()(x.numpy())
    assert found == pytest.approx(wanted[..., None])


class Mixing(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.mix, self.read = nn.Linear(4, 8), read

    def forward(self, x):
        return self.read(self.mix(x).tanh().cumsum(1))


SHAPES = {
    "every position": (lambda y: y, "all", 8),
    "a number at every position": (lambda y: y[..., 0], "all", 1),
    "the last, as wide as the sequence is long": (lambda y: y[:, -1], "last", 8),
    "the last, with its axis": (lambda y: y[:, -1:], "last", 8),
    "one number": (lambda y: y[:, -1, 0], "last", 1),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("as_function", [False, True])
def test_the_attacker_reads_all_that_the_target_gives(shape, as_function):
    read, sees, outputs = SHAPES[shape]
    module = Mixing(read)
    target = (lambda X: module(torch.tensor(X).float())) if as_function else module
    options = {"decimals": [], "steps": 2, "limit": 20, "tell": len}
    for asked, seen in ((None, 8 if sees == "all" else 1), ("last", 1)):
        found = audit(target, 4, sees=asked, **options)
        row = found.rows[0]
        assert (found.sees, found.outputs, row.method) == (asked or sees, outputs, "imitation")
        assert (row.tokens, row.numbers) == (8 * row.queries, seen * outputs * row.queries)
    if sees == "last":
        with pytest.raises(ValueError, match="last position's alone"):
            audit(target, 4, sees="all", **options)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_shows_every_position(tmp_path):
    module, x = Mixing(SHAPES["every position"][0]).eval(), torch.randn(2, 5, 4)
    shapes = ({0: "batch", 1: "n"},)
    torch.onnx.export(module, (x,), path := tmp_path / "a.onnx", dynamic_shapes=shapes)
    oracle = from_onnx(path)
    assert oracle.every_position()(x.numpy()) == pytest.approx(module(x).detach().numpy(), abs=1e-5)
    found = audit(oracle, decimals=[], steps=2, tell=len)
    assert (found.sees, found.architecture, found.parameters) == ("all", "guessed", None)


def test_token_ids_are_refused_before_any_query():
    told = []
    with pytest.raises(ValueError, match="takes token ids"):
        audit(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4)), 4, tell=told.append)
    with pytest.raises(TypeError, match="takes token ids"):
        audit(tiny("gpt2"), tell=told.append)
    assert told == []


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("host")
    return saved("gpt_neox", "host", num_hidden_layers=3)


def test_activations_are_a_real_models_hidden_states():
    texts = ["The cat sat down.", "A dog ran off."]
    ids = AutoTokenizer.from_pretrained(MINILM)(texts, return_tensors="pt")
    states = AutoModel.from_pretrained(MINILM)(**ids, output_hidden_states=True).hidden_states
    assert activations(MINILM, texts, 2) == pytest.approx(states[2].detach().numpy(), abs=1e-4)


def test_texts_of_unequal_length_lose_no_token_and_get_no_padding(host):
    found = activations("host", ["a b", "", "c d e", "f g h a b c d"], range(1, 3))
    ids = torch.tensor([[0, 1, 2], [2, 3, 4], [5, 6, 7], [0, 1, 2], [3, 0, 1]])
    states = host(ids, output_hidden_states=True).hidden_states
    assert found == pytest.approx(states[1].detach().numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("texts", "layer", "cause"),
    [
        ([" ", ""], 0, "no text"),
        ("a b", 0, "list of strings"),
        ([b"a b"], 0, "list of strings"),
        (["a " * 100_001], 0, "100,000 tokens"),
        (["a b"], 3, "layers 0 to 2"),
    ],
    ids=range(5),
)
def test_bad_texts(texts, layer, cause, host):
    with pytest.raises((TypeError, ValueError), match=cause):
        activations("host", texts, layer)


@pytest.mark.parametrize(("kind", "cause"), [("vit", "takes no text"), ("bert", "no tokenizer")])
def test_a_model_that_cannot_read_text(kind, cause, tmp_path):
    saved(kind, tmp_path)
    with pytest.raises(ValueError, match=cause):
        activations(tmp_path, ["a b"], 0)


@pytest.mark.parametrize(
    ("layer", "part", "cause"),
    [
        (range(1, 4), "block", "layers 0 to 2, not 3"),
        (range(10**12), "block", "layers 0 to 2"),
        (range(1, 1), "block", "consecutive"),
        (range(0, 3, 2), "block", "consecutive"),
        (range(2), "attention", "whole blocks"),
    ],
    ids=str,
)
def test_bad_ranges(layer, part, cause, host):
    with pytest.raises(ValueError, match=cause):
        from_pretrained("host", layer, part=part)


def test_two_blocks_on_a_text_from_the_command_line(host):
    def audited(contents):
        Path("notes.txt").write_bytes(contents)
        flags = "--layer 0:2 --text notes.txt --max-tokens 40 --steps 5 --device cpu --seed 0"
        return run_json(f"audit host {flags}")

    found = audited("é b c d\nd c b a\n".encode())
    assert (found["name"], found["sees"]) == ("host, layers 0:2, the blocks", "all")
    assert found["inputs"] == "2 given sequences of length 4"
    assert found["parameters"] == sum(x.numel() for x in host.layers[:2].parameters())
    assert [row["copy_error"] > 0 for row in found["rows"]] == [True, True]
    assert found["rows"][1]["tokens"] == 40
    assert audited("é b c d \r\n\r\nd c b a".encode("utf-8-sig"))["rows"] == found["rows"]


@pytest.mark.parametrize(
    ("flags", "contents", "cause"),
    [
        ("", b"", "holds no text"),
        ("", b" \n\n", "holds no text"),
        ("", "é".encode("latin-1"), "not UTF-8"),
        ("", "a b".encode("utf-16-le"), "not UTF-8"),
        ("--layer 2:4", b"a b", "layers 0 to 2, not 3"),
        ("--layer 1:1", b"a b", "consecutive"),
        ("--layer 1-2", b"a b", "such as 0:2"),
        ("--inputs notes.txt", b"a b", "place of --inputs"),
        ("--device nowhere", b"a b", "cannot be used"),
    ],
)
def test_bad_commands_ask_nothing(flags, contents, cause, host):
    Path("notes.txt").write_bytes(contents)
    said = run(f"audit host --text notes.txt {flags}", 2).stderr
    assert cause in said
    assert "This audit" not in said


def test_a_decoder_that_is_made_bidirectional(tmp_path):
    X, Y = entering_and_leaving(saved("llama", tmp_path, is_causal=False), 0, 1)
    oracle = from_pretrained(tmp_path, range(2), part="block", dtype="float64")
    assert oracle.every_position()(X) == pytest.approx(Y, abs=1e-5)
