"""Recover the heads of a softmax attention layer from its outputs on chosen inputs."""

from headwise.adapters.pretrained import from_pretrained
from headwise.adapters.torch import from_torch
from headwise.adapters.weights import read_weights
from headwise.errors import BudgetExceeded, FormatError, HeadwiseError, OracleError, RecoveryError
from headwise.learners.isolation import Isolation
from headwise.models.attention import Attention, load
from headwise.models.comparison import compare, distance, equivalent
from headwise.recovery import recover, verify
from headwise.result import Recovery

__all__ = [
    "Attention",
    "BudgetExceeded",
    "FormatError",
    "HeadwiseError",
    "Isolation",
    "OracleError",
    "Recovery",
    "RecoveryError",
    "compare",
    "distance",
    "equivalent",
    "from_pretrained",
    "from_torch",
    "load",
    "read_weights",
    "recover",
    "verify",
]
