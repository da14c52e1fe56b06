import numpy as np
import pytest
import torch
from commands import run_json
from oracles import multihead

from headwise import FormatError, OracleError, distance, from_onnx, load, read_weights, recover

# The exporters warn about their own workings.
pytestmark = pytest.mark.filterwarnings("ignore")


class Layer(torch.nn.Module):
    def __init__(self, last=False):
        super().__init__()
        self.attention, self.last = multihead(8, 2, batch_first=True).float(), last

    def forward(self, x):
        y = self.attention(x, x, x)[0]
        return y[:, -1] if self.last else y


def exported(path, module, batch=2, **options):
    torch.onnx.export(module.eval(), (torch.randn(batch, 5, 8),), path, verbose=False, **options)
    return path


@pytest.mark.parametrize(
    ("last", "batch", "free"),
    [(False, 2, {0: "batch", 1: "n"}), (True, 1, {1: "n"}), (False, 3, {1: "n"})],
)
def test_a_layer_with_a_free_length(tmp_path, last, batch, free):
    layer = Layer(last)
    path = exported(tmp_path / "layer.onnx", layer, batch, dynamo=True, dynamic_shapes=(free,))
    run_json(f"recover {path} --seed 0 -o {tmp_path}/out")
    assert distance(load(tmp_path / "out"), read_weights(layer.attention)) < 1e-4
    model = recover(from_onnx(path, readout=np.ones(8)), rng=0).model
    assert distance(model, read_weights(layer.attention, readout=np.ones(8))) < 1e-4


@pytest.mark.parametrize(
    ("axes", "message"),
    [(None, "frozen at 5"), ({"x": {0: "batch", 1: "n"}}, "declares a free sequence length")],
)
def test_a_frozen_length_is_found_at_once(tmp_path, axes, message):
    path = exported(
        tmp_path / "a.onnx", Layer(), dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    with pytest.raises(OracleError, match=f"{message}.*dynamic_shapes"):
        from_onnx(path)


def test_a_graph_that_takes_token_ids(tmp_path):
    torch.onnx.export(
        torch.nn.Embedding(5, 8), (torch.zeros(1, 3).long(),), tmp_path / "a.onnx", dynamo=False
    )
    with pytest.raises(OracleError, match="real-valued tokens"):
        from_onnx(tmp_path / "a.onnx")


def test_a_file_that_is_not_onnx(tmp_path):
    (tmp_path / "a.onnx").write_text("hello")
    with pytest.raises(FormatError, match="cannot open"):
        from_onnx(tmp_path / "a.onnx")
