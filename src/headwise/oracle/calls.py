"""One call to the oracle, here or on a worker."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dots, floats, lengths, unit
from headwise.errors import OracleError
from headwise.oracle.answers import read_answers, read_labels
from headwise.precision import as_balls

Oracle = Callable[[Array], object]


@dataclass(frozen=True)
class Caller:
    oracle: Oracle
    labels: bool  # whether it answers with labels
    readout_seed: int | None = None  # if set, the output is read along one random direction

    def __call__(self, X: Array, outputs: int | None) -> tuple[Array, int]:
        """The answers (batch, k), and the width of the oracle's own output.

        `outputs` is that width in earlier calls, if there were any.
        """
        X = np.require(X, requirements=["C", "W"])  # an array that has travelled may be read-only
        try:
            with np.errstate(all="ignore"):  # overflow is judged from the answers
                returned = self.oracle(X)
        except OracleError:  # from a wrapper of ours, which has said what is wrong
            raise
        except SystemExit as error:  # or a status of 0 would pass for a finished run
            raise OracleError(
                f"On an input of shape {X.shape} the oracle called sys.exit({error.code!r}), "
                "and gave no answer."
            ) from error
        except Exception as error:
            raise OracleError(
                f"On an input of shape {X.shape} the oracle raised {error!r}. {_hint(X, outputs)}"
            ) from error
        if self.labels:
            return read_labels(returned, X.shape), 1
        answers = read_answers(returned, X.shape, outputs)
        width = answers.shape[1]
        if self.readout_seed is not None:
            answers = dots(floats(answers), random_readout(self.readout_seed, width))[:, None]
        return answers, width


def random_readout(seed: int, width: int) -> Array:
    """Every worker finds the same one. It is no view, so that only one number a query is kept."""
    drawn = np.random.default_rng([seed, 1]).standard_normal(width)
    return unit(drawn) if width > 1 else np.ones(1)


def read_along(oracle: Oracle, readout: Array) -> Oracle:
    """The oracle's output along a saved read-out. An output of another width is left as it is."""

    def answer(X: Array) -> Array:
        answers = read_answers(oracle(X), X.shape, None)
        return dots(floats(answers), readout) if answers.shape[1] == len(readout) else answers

    return answer


def joined(parts: list[Array]) -> Array:
    """Batches of answers as one array, of balls if any batch holds them."""
    if any(part.dtype == object for part in parts):
        parts = [as_balls(part) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def not_finite(answers: Array) -> Array:
    return np.asarray(~np.isfinite(floats(answers)).all(axis=1))


def require_finite(X: Array, bad: Array) -> None:
    """`bad` marks the ordinary sequences whose answers are not finite."""
    if bad.any():
        raise OracleError(
            f"The oracle returned NaN or infinity for {bad.sum()} of {len(X)} ordinary sequences "
            f"of length {X.shape[1]}, with token norms of {lengths(X[bad]).max(axis=1).min():.2g}. "
            "Look for NaN in its weights, a mask that hides every token, or an exp that overflows."
        )


def _hint(X: Array, outputs: int | None) -> str:
    if outputs is None:
        return (
            "It must take a float64 NumPy array of shape (batch, n, dim), not token ids, and "
            "return shape (batch,) or (batch, k). Check `dim`, and that it takes a batch and not "
            "one sequence. A torch module goes through headwise.from_torch, which calls module(x)."
        )
    return (
        f"It answered earlier queries. These tokens have norms up to {lengths(X).max():.0e}, "
        "and any size must be accepted. If the shape is the cause, see `max_length` and "
        "`batch_size`."
    )
