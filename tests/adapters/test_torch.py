import numpy as np
import pytest
import torch
import transformers
from oracles import MINILM, assert_promises, multihead

from headwise import equivalent, from_pretrained, from_torch, read_weights, recover

X = np.random.default_rng(0).normal(size=(5, 5, 8))
READOUT = np.linspace(-1, 2, 8)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_multihead_attention(batch_first, bias):
    module = multihead(8, 2, batch_first=batch_first, bias=bias, dropout=0.5)
    target, truth = from_torch(module, readout=READOUT), read_weights(module, readout=READOUT)
    sequences = torch.tensor(X)
    expected = np.array([module.eval()(x, x, x)[0][-1].tolist() for x in sequences])
    np.testing.assert_allclose(from_torch(module)(X), expected, atol=1e-13)
    np.testing.assert_allclose(read_weights(module)(X), expected, atol=1e-13)
    np.testing.assert_allclose(target(X), expected @ READOUT, atol=1e-13)
    assert equivalent(recover(target, rng=0).model, truth)


def test_the_callers_module_is_left_as_it_was():
    module = multihead(8, 2, dropout=0.5).float()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    result = recover(from_torch(module, readout=READOUT, dtype="float64"), rng=0)
    assert_promises(result, read_weights(module, readout=READOUT))
    assert result.noise < 1e-14
    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", torch.float32, np.float32, np.dtype("float32")])
def test_dtype_spellings(dtype):
    answers = from_torch(multihead(8, 2), dtype=dtype)(X)
    np.testing.assert_array_equal(answers, answers.astype(np.float32))


def test_a_pretrained_layer_is_the_one_inside_the_model():
    model = transformers.AutoModel.from_pretrained(MINILM).double()
    attention, seen = model.encoder.layer[2].attention, {}
    attention.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0]))
    attention.output.dense.register_forward_hook(lambda *call: seen.update(y=call[2]))
    with torch.no_grad():
        model(torch.tensor([[101, 7592, 2088, 102]]))
    for layer in (from_pretrained(MINILM, 2, dtype="float64"), read_weights(MINILM, 2)):
        np.testing.assert_allclose(layer(seen["x"].numpy()), seen["y"][:, -1], atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_torch("layer"), "expected a torch module"),
        (lambda: read_weights(torch.nn.Linear(2, 2)), "MultiheadAttention"),
        (lambda: from_torch(multihead(8, 2, add_zero_attn=True)), "add_zero_attn"),
        (lambda: from_torch(multihead(8, 2), readout=[1, 2]), r"readout must have shape \(8,\)"),
        (lambda: from_torch(multihead(8, 2), dtype="int8"), "dtype must be one of"),
        (lambda: from_pretrained(MINILM, layer=6), "layers 0 to 5"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
