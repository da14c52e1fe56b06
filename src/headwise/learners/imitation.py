"""Imitation: the baseline, which trains a layer of the right shape on answers to random tokens."""

from dataclasses import dataclass

from headwise.arguments import whole
from headwise.arrays import rms
from headwise.errors import Setback
from headwise.extras import require
from headwise.learners.protocol import Problem
from headwise.models.attention import Attention

LENGTH = 4  # of the sequences
PLENTY = 20  # numbers in the answers for each parameter, where there is no budget


@dataclass(frozen=True)
class Imitation:
    """The baseline: a student with the layer's head count, trained by SOAP and then L-BFGS.

    It spends the whole budget on random sequences, or asks 20 numbers a parameter if there is none.
    It takes plain or rotary heads, with or without a norm before them. It needs torch.

    Args:
        steps: of each optimiser.
    """

    steps: int = 1000

    def __post_init__(self) -> None:
        whole("steps", self.steps, 1)
        require("torch")

    def learn(self, problem: Problem) -> Attention:
        from headwise.imitation.heads import HeadsStudent
        from headwise.imitation.student import Student

        d, k, rotary = problem.dim, problem.outputs, problem.findings.rotary
        if problem.obstacle:
            raise Setback(f"it takes attention alone, and this oracle has {problem.obstacle.name}")
        if not (heads := problem.heads or problem.max_heads):
            raise Setback("it must be told the head count")
        width = problem.rank or (max(d // heads, 2) if rotary else d)
        if (count := problem.queries_left) is None:
            count = PLENTY * heads * (width * (2 * d - width) + d * k) // k
        length = problem.access.domain.length(LENGTH * (1 + rotary))
        X = problem.access.domain.sample(max(count, 1), length, problem.findings.scale, problem.rng)
        Y = problem.ask(X).reshape(len(X), 1, k)
        module, size = HeadsStudent(d, heads, width, k, rotary), rms(Y) or 1.0
        student = Student(module, list(module.named_parameters()))
        student.train(X, Y / size, self.steps, problem.rng, lambda _: None)
        module.finish(X, Y / size, self.steps)
        return module.model(size)
