"""The one way to the oracle: it counts, budgets, batches and validates."""

from collections.abc import Callable

import numpy as np

from headwise.arguments import largest_norm, optional_whole, whole
from headwise.arrays import Array, floats, lengths
from headwise.errors import BudgetExceeded, OracleError, RecoveryError, Setback
from headwise.oracle.answers import read_answers
from headwise.oracle.bounds import Bounds
from headwise.precision import balls, digits_held
from headwise.progress import Progress, Reporter

Oracle = Callable[[Array], object]

BATCH_FLOATS = 2**18  # 2 MB a call: enough to hide a call's overhead, and it stays in cache
MAX_DIM = 16_384  # one dense d×d array, which learners need, then takes 2 GB
CHECK_QUERIES = 250  # about what a check takes, for estimates
SHORTEST_LIMIT = 3  # shorter sequences do not determine the heads (Proposition 3.1)


class Gateway:
    def __init__(
        self,
        oracle: Oracle,
        dim: int | None,
        max_length: int | None,
        max_queries: int | None,
        batch_size: int | None,
        report: Reporter,
        max_norm: float | None = None,
    ) -> None:
        if not callable(oracle):
            raise TypeError(f"the oracle must be callable, not {type(oracle).__name__}")
        self.dim = _dimension(dim, getattr(oracle, "dim", None))
        self.max_length = optional_whole("max_length", max_length, SHORTEST_LIMIT)
        self.bounds = Bounds(largest_norm(max_norm))
        self._max_queries = optional_whole("max_queries", max_queries, 0)
        self._batch_size = optional_whole("batch_size", batch_size, 1)
        self._oracle, self._report = oracle, report
        self._expected: int | None = None
        self.outputs: int | None = None
        self.digits_seen = 0  # in the longest answer, which bounds how many are right
        self.stage = "probe"
        self.by_stage = {"probe": 0, "learn": 0, "check": 0}
        self.tokens = 0
        self.largest_norm = 0.0

    @property
    def queries(self) -> int:
        return sum(self.by_stage.values())

    def expect(self, more: int) -> None:
        """Tell the progress display roughly how many queries this stage has still to ask."""
        self._expected = self.queries + more + CHECK_QUERIES * (self.stage != "check")

    def batch_size(self, length: int) -> int:
        return self._batch_size or max(1, BATCH_FLOATS // (length * self.dim))

    def ask(self, X: Array, *, extreme: bool = False) -> Array:
        """The (batch, k) answers to X, all finite.

        Overflow on `extreme` inputs is the learner's setback, not the oracle's fault.
        """
        return floats(self._finite(X, extreme))

    def spend(self, X: Array) -> Array:
        """Like `ask` on extreme inputs, for a fresh array that the caller will not read again."""
        return floats(self._finite(X, extreme=True, copy=False))

    def ask_balls(self, X: Array, *, extreme: bool = False) -> Array:
        """Like `ask`, with every digit that the oracle gave."""
        answers = self._finite(X, extreme)
        return answers if answers.dtype == object else balls(answers)

    def ask_unchecked(self, X: Array) -> Array:
        """The answers to X, which may hold NaN or infinity."""
        return floats(self._answers(X.copy()))

    def _finite(self, X: Array, extreme: bool, copy: bool = True) -> Array:
        answers = self._answers(X.copy() if copy else X)
        bad = ~np.isfinite(floats(answers)).all(axis=1)
        if not bad.any():
            return answers
        size = lengths(X[bad]).max(axis=1).min()
        if extreme:
            raise Setback(f"the oracle gives NaN or infinity on tokens of norm {size:.0e}")
        raise OracleError(
            f"The oracle returned NaN or infinity for {bad.sum()} of {len(X)} ordinary sequences "
            f"of length {X.shape[1]}, with token norms of {size:.2g}. Look for NaN in its "
            "weights, a mask that hides every token, or an exp that overflows."
        )

    def _answers(self, X: Array) -> Array:
        """X must be a C-contiguous float64 array that the oracle is free to write to."""
        if self._max_queries is not None and self.queries + len(X) > self._max_queries:
            total = max(self._expected or 0, self.queries + len(X))
            raise BudgetExceeded(
                f"max_queries={self._max_queries} ran out in the {self.stage} stage, after "
                f"{self.queries} queries. The run needs {'roughly' if self._expected else 'over'} "
                f"{total}. Raise `max_queries`."
            )
        size = self.batch_size(X.shape[1])
        parts = [self._call(X[i : i + size]) for i in range(0, len(X), size)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _call(self, X: Array) -> Array:
        if (longest := float(lengths(X).max())) > self.bounds.norm:
            raise RecoveryError(f"This needs a token of norm {longest:.1e}, past `max_norm`.")
        self.by_stage[self.stage] += len(X)
        self.tokens += X.shape[0] * X.shape[1]
        self.largest_norm = max(self.largest_norm, longest)
        try:
            with np.errstate(all="ignore"):  # overflow is judged from the answers
                returned = self._oracle(X)
        except OracleError:  # from a wrapper of ours, which has said what is wrong
            raise
        except Exception as error:
            raise OracleError(
                f"On an input of shape {X.shape} the oracle raised {error!r}. {self._hint(X)}"
            ) from error
        answers = read_answers(returned, X.shape, self.outputs)
        self.outputs = answers.shape[1]
        if answers.dtype == object and self.stage == "probe":
            self.digits_seen = max(self.digits_seen, digits_held(answers))
        self._report(Progress(self.stage, self.queries, self._expected))
        return answers

    def _hint(self, X: Array) -> str:
        if self.outputs is None:
            return (
                "It must take a float64 NumPy array of shape (batch, n, dim), and return shape "
                "(batch,) or (batch, k). Check `dim`, and that it takes a batch and not one "
                "sequence. A torch module goes through headwise.from_torch, which calls module(x)."
            )
        return (
            f"It answered earlier queries. These tokens have norms up to {lengths(X).max():.0e}, "
            "and any size must be accepted. If the shape is the cause, see `max_length` and "
            "`batch_size`."
        )


def _dimension(given: int | None, declared: object) -> int:
    if given is None and declared is None:
        raise TypeError("dim is needed, since the oracle has no `dim` attribute")
    dim = whole("dim", declared if given is None else given, 1)
    if isinstance(declared, int) and declared != dim:
        raise ValueError(f"dim is {dim}, but the oracle's own `dim` is {declared}")
    if dim > MAX_DIM:
        raise ValueError(
            f"dim={dim} is over the limit of {MAX_DIM}: "
            f"one dim × dim array would take {8 * dim**2 / 1e9:,.0f} GB"
        )
    return dim
