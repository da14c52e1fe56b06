"""A new part or learner is one class and one line in a table, and a model family needs neither."""

from dataclasses import dataclass

import numpy as np
import pytest
from hosts import forward, saved
from oracles import oracle, weights
from scipy.special import logit

import headwise
from headwise.models.base import Model
from headwise.parts import PARTS
from headwise.parts.part import Part, Survey
from headwise.probing import probe
from headwise.recovery.methods import DEFAULTS


@pytest.fixture
def added():
    tables = []
    yield lambda table, entry: (table.append(entry), tables.append(table))
    for table in tables:
        table.pop()


@dataclass
class Compressed(Model):
    inner: headwise.Attention

    def __call__(self, X):
        return np.arcsinh(self.inner(X))

    def _attention(self):
        return self.inner._attention()

    _stored = _restored = None


class Arcsinh(Part):
    """The output goes through arcsinh."""

    @classmethod
    def detect(cls, access, rng):
        return Survey(cls(), *probe(access.through(lambda ask, X: np.sinh(ask(X))), rng))

    def around(self, model):
        return Compressed(model)

    def check(self, model, check, problem):
        return super().check(model.inner, check, problem)


def test_a_part(added):
    inner, X = oracle(weights(4, 2, 0)), np.random.default_rng(0).normal(size=(5, 6, 4))

    def compressed(X):
        return inner(X).arcsinh().numpy()

    with pytest.raises(headwise.RecoveryError, match="not linear"):
        headwise.recover(compressed, 4, rng=0)
    added(PARTS, Arcsinh)
    assert headwise.recover(compressed, 4, rng=0).model(X) == pytest.approx(compressed(X))


class OneHead:
    def priority(self, problem):
        return 9 if problem.heads == 1 else None

    def learn(self, problem):
        eye = np.eye(problem.dim)
        v, u, q = problem.ask(eye[:, None]), eye.repeat(len(eye), 0), np.tile(eye, (len(eye), 1))
        shares = (problem.ask(np.stack([q + u, q], axis=1)) - q @ v) / (u @ v)
        return headwise.Attention([logit(shares).reshape(eye.shape)], [v])


def test_a_learner(added):
    added(DEFAULTS, OneHead())
    one, two = (headwise.recover(oracle(weights(4, H, 0)), 4, heads=H, rng=0) for H in (1, 2))
    assert (type(one.method), type(two.method)) == (OneHead, headwise.Isolation)


def test_a_family(tmp_path):
    host = saved("granite", tmp_path, num_key_value_heads=2, attention_multiplier=0.7)
    found = headwise.recover(headwise.from_pretrained(tmp_path, dtype="float64"), rng=0)
    assert headwise.equivalent(found.model, headwise.read_weights(tmp_path), tol=1e-6)
    assert forward(headwise.substitute(host, found)) == pytest.approx(forward(host), abs=1e-5)
