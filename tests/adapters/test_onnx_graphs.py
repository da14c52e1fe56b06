"""ONNX graphs built node by node, for the shapes and inputs that an export can have."""

import copy

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from headwise import FormatError, OracleError, from_onnx

rng = np.random.default_rng(0)
W, V = rng.normal(size=(2, 4, 4)) / 2
X = rng.normal(size=(5, 6, 4))
FREE = ["batch", "n", 4]
CONSTANTS = {"W": W, "V": V, "one": [1], "last": [-1], "end": [2**31], "table": np.zeros((4, 4))}


def attend(X):
    weights = np.exp(np.einsum("bi,ij,bnj->bn", X[:, -1], W, X))
    return np.einsum("bn,bni->bi", weights / weights.sum(1, keepdims=True), X) @ V


def step(line):
    """A node from "output = Operator inputs"."""
    output, _, operator, *inputs = line.split()
    if operator == "Swap":
        return make_node("Transpose", inputs, [output], perm=[1, 0, 2])
    return make_node(operator, inputs, [output])


@pytest.fixture
def graph(tmp_path):
    def build(inputs=None, roles="x x x", before=(), after=(), output="y", **constants):
        q, k, v = roles.split()
        nodes = [
            *map(step, before),
            step(f"qW = MatMul {q} W"),
            make_node("Transpose", [k], ["kT"], perm=[0, 2, 1]),
            *map(
                step, ["s = MatMul qW kT", "p = Softmax s", f"z = MatMul p {v}", "y = MatMul z V"]
            ),
            *map(step, after),
        ]
        declared = [
            make_tensor_value_info(name, onnx.TensorProto.DOUBLE, shape)
            for name, shape in (inputs or {"x": FREE}).items()
        ]
        fixed = [
            onnx.numpy_helper.from_array(np.array(x), k) for k, x in (CONSTANTS | constants).items()
        ]
        outputs = [make_tensor_value_info(output, onnx.TensorProto.DOUBLE, None)]
        whole = make_graph(nodes, "layer", declared, outputs, fixed)
        model = make_model(whole, opset_imports=[make_opsetid("", 17)], ir_version=8)
        onnx.save(model, path := tmp_path / "layer.onnx")
        return path

    return build


def free(names):
    return dict.fromkeys(names.split(), FREE)


RESHAPED = {"before": ["r = Reshape x shape"], "roles": "r r r"}
SWAPPED = {"before": ["r = Swap x"], "roles": "r r r", "after": ["o = Swap y"], "output": "o"}


@pytest.mark.parametrize(
    "options",
    [
        {"after": ["o = Slice y last end one"], "output": "o"},
        {"after": ["l = Slice y last end one", "o = Squeeze l one"], "output": "o"},
        RESHAPED | {"shape": [1, -1, 4]},
        RESHAPED | {"shape": [2, -1, 4]},
        RESHAPED | {"shape": [4, -1, 4]},
        RESHAPED | {"shape": [32, -1, 4]},
        {"inputs": free("query key value"), "roles": "query key value"},
        {"inputs": free("a b c"), "roles": "b c a"},
        {"inputs": free("x memory"), "roles": "x memory memory"},
        {"inputs": free("x unused")},
        {"inputs": {"q": ["batch", 1, 4], "kv": FREE}, "roles": "q kv kv"},
    ],
)
def test_graphs_that_work(graph, options):
    path = graph(**options)
    np.testing.assert_allclose(from_onnx(path)(X), attend(X), atol=1e-13)
    np.testing.assert_allclose(from_onnx(path, readout=V[0])(X), attend(X) @ V[0], atol=1e-13)


@pytest.mark.parametrize("roles", ["r r r", "r r x", "r x x", "x r x", "x x r"])
def test_positions_never_get_the_tokens(graph, roles):
    with pytest.raises(OracleError, match=r"`pos`.*no token ids, positions or mask"):
        from_onnx(graph(free("x pos"), roles, ["r = Add x pos"]))


def test_positions_that_act_through_an_even_function_never_get_the_tokens(graph):
    with pytest.raises(OracleError, match="`pos`"):
        from_onnx(graph(free("x pos"), "r r r", ["c = Abs pos", "r = Add x c"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"inputs": free("q kv pos"), "roles": "q r kv", "before": ["r = Add kv pos"]},
            "it takes `pos`",
        ),
        (
            {"inputs": free("q k v") | {"mask": ["batch", "n", "n"]}, "roles": "q k v"}
            | {"after": ["o = Add y mask"], "output": "o"},
            "it takes `mask`",
        ),
        ({"inputs": free("x") | {"mask": ["batch", "n"]}}, "it takes `mask`"),
        ({"inputs": {"q": FREE, "kv": ["batch", 7, 4]}, "roles": "q kv kv"}, "`kv` frozen at 7"),
        (SWAPPED | {"inputs": {"x": ["n", 1, 4]}}, "along axis 0.*batch fixed at 1"),
        (SWAPPED | {"inputs": {"x": ["n", 2, 4]}}, "along axis 0.*batch fixed at 2"),
        ({"inputs": {"x": ["batch", 5, 4]}}, "length frozen at 5"),
        (RESHAPED | {"shape": [0, 5, 4]}, "declares a free sequence length.*frozen at 5"),
        (
            {"before": ["a = Shape x", "b = Gather a one", "c = Gather table b", "r = Add x c"]}
            | {"roles": "r r r"},
            r"only these of the lengths tried: \[1, 2, 3\]",
        ),
        (RESHAPED | {"shape": [0, 37, 4]}, "cause is unknown"),
        ({"output": "p"}, "first output of .*`p`"),
        ({"after": ["o = Swap y"], "output": "o"}, "first output of .*`o`"),
    ],
)
def test_a_refusal_names_the_true_cause(graph, options, message):
    with pytest.raises(OracleError, match=message):
        from_onnx(graph(**options))


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "layer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FormatError, match="Git LFS pointer"):
        from_onnx(path)


def test_an_input_that_declares_no_shape(graph):
    assert from_onnx(graph({"x": None}), dim=4)(X) == pytest.approx(attend(X))


def test_a_workers_copy_refuses_a_file_that_was_replaced(graph):
    oracle = from_onnx(graph())
    assert copy.copy(oracle)(X) == pytest.approx(attend(X))
    graph(V=1.001 * V)
    with pytest.raises(OracleError, match="has changed since"):
        copy.copy(oracle)


def test_a_missing_kernel_is_not_called_damage(graph):
    model = onnx.load(
        path := graph(
            after=["half = Cast y", "sum = MatMul half half", "out = Cast sum"], output="out"
        )
    )
    casts = [node for node in model.graph.node if node.op_type == "Cast"]
    for node, kind in zip(casts, ("BFLOAT16", "DOUBLE"), strict=True):
        node.attribute.append(onnx.helper.make_attribute("to", getattr(onnx.TensorProto, kind)))
    onnx.save(model, path)
    with pytest.raises(OracleError, match="no CPU kernel"):
        from_onnx(path)
