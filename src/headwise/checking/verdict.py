"""Whether a model may be called right, from its output error and its heads' uncertainties."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array

LENGTHS = (3, 8)  # two tokens cannot tell (W, v) from (−W, −v)
CHECK_LENGTH = 256  # the longest sequence to try, unless the user says otherwise
LONGEST_CHECK = 2**17  # ten such sequences of 1,024 entries a token take 10 GB
NOISE_SLACK = 10  # the probe's figure for the noise is rough, and is taken on softer scores
UNKNOWN = 0.05  # past this, ten times a head's uncertainty is a poor bound on its error
UNKNOWN_IF_COARSE = 0.3  # past this, not even a head's presence is shown


@dataclass(frozen=True)
class Verdict:
    """What `Recovery` reports of a check. `objection` says why the model fails, if it does."""

    error: float
    uncertainty: Array
    noise: float
    length: int  # of the longest sequence that was checked
    objection: str | None
    final: bool = False  # whether the objection would hold against any other model too
    input_limit: float | None = None  # on entries, past which the oracle clips or overflows

    def with_error(self, error: float, tol: float | None) -> "Verdict":
        """The verdict once another group of queries has given this error."""
        worst = float(np.max([self.error, error]))
        return verdict(worst, self.uncertainty, self.noise, self.length, tol)


def unconfirmed(heads: int, error: float, noise: float, objection: str) -> Verdict:
    return Verdict(error, np.full(heads, np.inf), noise, 0, objection)


def widened(uncertainties: Array, misfit: float, slack: float = NOISE_SLACK) -> Array:
    """Widen a fit's standard errors, if fresh answers miss it by more than their noise."""
    return uncertainties * max(1, misfit / slack)


def error_limit(noise: float, tol: float | None) -> float:
    return float(min(noise ** (1 / 3), 0.1)) if tol is None else tol


def uncertainty_limit(noise: float) -> float:
    """Coarse answers cannot confirm a head as closely, so from a noise of 1e-4 the limit rises."""
    return float(np.clip(5 * np.sqrt(noise), UNKNOWN, UNKNOWN_IF_COARSE))


def verdict(
    error: float, uncertainties: Array, noise: float, length: int, tol: float | None
) -> Verdict:
    limit = error_limit(noise, tol)
    objection = None
    if not error <= limit:
        objection = f"the model's outputs are off by {error:.1e}, and tol is {limit:.1e}"
    elif not np.all(uncertainties <= uncertainty_limit(noise)):
        h = int(np.argmax(uncertainties))
        objection = (
            f"the answers do not confirm head {h}: its uncertainty is {uncertainties[h]:.1e}"
        )
    return Verdict(error, uncertainties, noise, length, objection)
