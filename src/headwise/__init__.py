"""Recover the heads of a softmax attention layer from its outputs on chosen inputs."""

from headwise.adapters.entries import (
    activations,
    from_pretrained,
    from_torch,
    read_weights,
    substitute,
)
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
from headwise.learners.fit import Fit
from headwise.learners.imitation import Imitation
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.learners.protocol import Problem
from headwise.learners.separation import Separation
from headwise.models.attention import Attention
from headwise.models.block import Block
from headwise.models.comparison import compare, distance, equivalent
from headwise.models.distinguishing import distinguish
from headwise.models.feed_forward import FeedForward
from headwise.models.kinds import load
from headwise.models.norms import Norm
from headwise.models.transformer import Transformer
from headwise.paper.enclosures import enclose
from headwise.recovery import (
    recover,
    recover_from_block,
    recover_from_labels,
    recover_transformer,
    recover_whole_block,
    verify,
)
from headwise.recovery.result import Recovery
from headwise.sweeping import sweep
from headwise.sweeping.result import Sweep
from headwise.version import __version__ as __version__

__all__ = [
    "Attention",
    "Audit",
    "Block",
    "BudgetExceeded",
    "CheckpointError",
    "FeedForward",
    "Fit",
    "FormatError",
    "HeadwiseError",
    "Imitation",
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
    "Sweep",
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
    "recover_whole_block",
    "substitute",
    "sweep",
    "verify",
]
