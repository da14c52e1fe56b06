"""Recover the heads of a softmax attention layer from its outputs on chosen inputs."""

from importlib import import_module
from typing import TYPE_CHECKING

from headwise.adapters.onnx import from_onnx
from headwise.auditing.findings import Audit
from headwise.auditing.rows import Row
from headwise.auditing.running import audit
from headwise.errors import (
    BudgetExceeded,
    CheckpointError,
    FormatError,
    HeadwiseError,
    OracleError,
    RecoveryError,
    Setback,
)
from headwise.extras import installed, require
from headwise.learners.fit import Fit
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.learners.protocol import Problem
from headwise.learners.separation import Separation
from headwise.models.attention import Attention
from headwise.models.comparison import compare, distance, equivalent
from headwise.models.distinguishing import distinguish
from headwise.models.kinds import load
from headwise.models.norms import Norm
from headwise.models.transformer import Transformer
from headwise.paper.enclosures import enclose
from headwise.recovery import (
    recover,
    recover_from_block,
    recover_from_labels,
    recover_transformer,
    verify,
)
from headwise.recovery.result import Recovery
from headwise.sweeping import sweep
from headwise.version import __version__ as __version__

if TYPE_CHECKING:
    from headwise.adapters.pretrained import from_pretrained
    from headwise.adapters.substitution import substitute
    from headwise.adapters.texts import activations
    from headwise.adapters.torch import from_torch
    from headwise.adapters.weights import read_weights

# These import libraries that are slow to load and optional, so they wait for their first use.
_ADAPTERS = {
    "activations": ("texts", "transformers", "torch"),
    "from_pretrained": ("pretrained", "transformers", "torch"),
    "from_torch": ("torch", "torch"),
    "read_weights": ("weights", "torch"),
    "substitute": ("substitution", "transformers", "torch"),
}

__all__ = [
    "Attention",
    "Audit",
    "BudgetExceeded",
    "CheckpointError",
    "Fit",
    "FormatError",
    "HeadwiseError",
    "Interpolation",
    "Isolation",
    "Norm",
    "OracleError",
    "Problem",
    "Recovery",
    "RecoveryError",
    "Row",
    "Separation",
    "Setback",
    "Transformer",
    "activations",
    "audit",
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
    "recover_from_block",
    "recover_from_labels",
    "recover_transformer",
    "substitute",
    "sweep",
    "verify",
]


def __getattr__(name: str) -> object:
    if name not in _ADAPTERS:
        raise AttributeError(f"module 'headwise' has no attribute {name!r}")
    module, *libraries = _ADAPTERS[name]
    if not all(map(installed, libraries)):
        return lambda *_, **__: require(*libraries)
    return getattr(import_module(f"headwise.adapters.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
