"""Recover the heads of a softmax attention layer from its outputs on chosen inputs."""

from headwise.adapters.onnx import from_onnx
from headwise.adapters.pretrained import from_pretrained
from headwise.adapters.torch import from_torch
from headwise.adapters.weights import read_weights
from headwise.errors import BudgetExceeded, FormatError, HeadwiseError, OracleError, RecoveryError
from headwise.learners.fit import Fit
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.models.attention import Attention, load
from headwise.models.comparison import compare, distance, equivalent
from headwise.models.witness import distinguish
from headwise.recovery import recover, verify
from headwise.result import Recovery
from headwise.stability import enclose

__all__ = [
    "Attention",
    "BudgetExceeded",
    "Fit",
    "FormatError",
    "HeadwiseError",
    "Interpolation",
    "Isolation",
    "OracleError",
    "Recovery",
    "RecoveryError",
    "compare",
    "distance",
    "distinguish",
    "enclose",
    "equivalent",
    "from_onnx",
    "from_pretrained",
    "from_torch",
    "load",
    "read_weights",
    "recover",
    "verify",
]
