"""Students: that they learn, and that they start with nothing of the target's."""

import numpy as np
import pytest
import torch
from hosts import block_in, tiny
from torch import nn
from torch.nn.utils import parametrizations, prune

from headwise import audit, from_torch
from headwise.adapters.students import blank_of
from headwise.imitation.student import Student

D = 6
X = np.random.default_rng(0).standard_normal((3, 5, D))
SECRET = torch.zeros(D, D)


class Keeper(nn.Module):
    """A layer with one parameter, and a second matrix that `read` finds somewhere else."""

    def __init__(self, read):
        super().__init__()
        self.first, self.read = nn.Linear(D, D), read

    def forward(self, x):
        return self.first(x).tanh() @ self.read(self)


def with_buffer(persistent=True):
    module = Keeper(lambda self: self.W)
    module.register_buffer("W", torch.randn(D, D), persistent)
    return module


def with_attribute(value, read):
    module = Keeper(lambda self: read(self.kept))
    module.kept = value
    return module


def with_closure():
    W = torch.randn(D, D)
    return Keeper(lambda _: W)


def with_hook():
    module, other = nn.Linear(D, D), nn.Linear(D, D)
    module.register_forward_hook(lambda _, __, y: other(y.tanh()))
    return module


def frozen():
    return Keeper(lambda self: self.first.weight).requires_grad_(False)


def with_batch_norm():
    module = nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(5))
    module(torch.randn(9, 5, D))
    return module.eval()


def with_global():
    class Global(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() @ SECRET

    SECRET.normal_()
    return Global(D, D)


def in_class():
    class Shared(nn.Linear):
        W = torch.randn(D, D)

        def forward(self, x):
            return super().forward(x).tanh() @ self.W

    return Shared(D, D)


ERASABLE = {
    "parameters": lambda: nn.TransformerEncoderLayer(D, 2, 8, batch_first=True),
    "frozen parameters": frozen,
    "a buffer": with_buffer,
    "a buffer that is not saved": lambda: with_buffer(persistent=False),
    "an attribute": lambda: with_attribute(torch.randn(D, D), lambda x: x),
    "a list in a dictionary": lambda: with_attribute({0: [torch.randn(D, D)]}, lambda x: x[0][0]),
    "a closure": with_closure,
    "a hook": with_hook,
    "running statistics": with_batch_norm,
    "a parametrisation": lambda: parametrizations.weight_norm(nn.Linear(D, D)),
    "a pruning mask": lambda: prune.l1_unstructured(nn.Linear(D, D), "weight", 0.5),
}
OUT_OF_REACH = {
    "an array": lambda: with_attribute(torch.randn(D, D).numpy(), torch.from_numpy),
    "a list of numbers": lambda: with_attribute(torch.randn(D, D).tolist(), torch.tensor),
    "integers": lambda: with_attribute(torch.randint(-9, 9, (D, D)), torch.Tensor.float),
    "a global": with_global,
    "a class": in_class,
}


def blank(module, **options):
    oracle = from_torch(module, dim=X.shape[2], **options)
    return blank_of(oracle.every_position(), torch.device("cpu"), X)


@pytest.mark.parametrize("place", ERASABLE)
def test_a_student_is_the_same_whatever_the_targets_weights(place):
    targets, students = [], []
    for seed in (0, 1):
        torch.manual_seed(seed)
        module = ERASABLE[place]()
        before = from_torch(module, dim=D)(X)
        found = blank(module)
        student = Student(found.forward, found.weights)
        student.train(X, np.cos(X), 3, np.random.default_rng(0), look=float)
        assert np.array_equal(from_torch(module, dim=D)(X), before)
        targets.append(before)
        students.append(student(X))
    assert not np.allclose(*targets)
    assert np.array_equal(*students)
    assert students[0].std() > 0


@pytest.mark.parametrize("place", OUT_OF_REACH)
def test_weights_that_cannot_be_erased_leave_the_architecture_to_be_guessed(place):
    assert blank(OUT_OF_REACH[place]()) is None
    found = audit(OUT_OF_REACH[place](), D, decimals=[], steps=1, limit=9, tell=len)
    assert found.architecture == "guessed"
    assert found.rows[0].copy_error > 0.5


def test_a_read_out_is_a_weight_too():
    first, second = (blank(nn.MultiheadAttention(D, 2), readout=x) for x in X[0, :2])
    assert torch.equal(first.forward(torch.tensor(X)), second.forward(torch.tensor(X)))
    assert sum(x.numel() for _, x in first.weights) == 4 * D * D + 5 * D


def test_a_table_of_positions_counts_only_as_far_as_it_is_read():
    class Placed(nn.Embedding):
        def forward(self, x):
            return x + self.weight[: x.shape[1]]

    found = blank(Placed(1000, D))
    assert (found.parameters, found.active) == (1000 * D, X[0].size)
    assert blank(with_buffer()).active is None


def test_a_student_reaches_weights_of_any_size():
    torch.manual_seed(0)
    module = nn.MultiheadAttention(4, 1, bias=False)
    module.out_proj.weight.data *= 1000
    found = audit(module, max_queries=[30], steps=1000, rng=0, tell=len)
    assert found.rows[1].copy_error <= 0.1


def test_masks_angles_and_sinusoids_belong_to_the_architecture():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(D, D)
            self.register_buffer("mask", torch.ones(1, 9, 9).tril())
            self.register_buffer("angles", 100.0 ** -torch.linspace(0, 1, D))
            self.places = torch.arange(9)
            self.register_buffer("waves", (self.places[:, None] * self.angles).cos())

        def forward(self, x):
            n = x.shape[1]
            turned = (self.places[:n, None] * self.angles).sin() + self.waves[:n]
            return self.mask[:, :n, :n] @ super().forward(x) + torch.tensor(0.5) * turned

    module = Masked()
    found = blank(module)
    assert [name for name, _ in found.weights] in (["weight", "bias"], ["bias", "weight"])
    for name, tensor in found.weights:
        tensor.data.copy_(getattr(module, name))
    x = torch.tensor(X).float()
    assert torch.equal(found.forward(x), module(x))


def test_the_parameters_are_those_of_the_part_that_runs():
    block = block_in(tiny("gpt2", hidden_size=D, num_attention_heads=2), 0)
    wanted = sum(x.numel() for part in (block.ln_1, block.attn) for x in part.parameters())
    assert sum(x.numel() for _, x in blank(block, part="sublayer").weights) == wanted


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_leaves_torchs_state_alone_and_needs_none_of_it(mode):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(D, 2), nn.GELU(), nn.Linear(2, D))
    state = torch.get_rng_state()
    with mode():
        for target in (module, lambda X: module(torch.tensor(X).float())):
            found = audit(target, D, decimals=[], steps=1000, rng=0, tell=len)
            assert found.rows[0].copy_error < 0.3
    assert torch.equal(torch.get_rng_state(), state)
