"""The ways in which an imitator might spend what a setting allows."""

import math
from dataclasses import dataclass

from headwise.auditing.referee import Referee
from headwise.auditing.settings import Setting
from headwise.auditing.target import Target
from headwise.oracle.domain import Domain

HALVINGS = 7  # of the longest sequence
LOUDEST = 1e9  # the most that inputs are scaled up, so that their squares fit in float32
# Numbers answered for each parameter, past which a failure may be the optimiser's. Imitation first
# succeeds at about two on ordinary sequences, and at about ten on long ones, which average the
# attention away.
SCARCE, SCARCE_IF_LONG = 1, 12


@dataclass(frozen=True)
class Tactic:
    """Ordinary sequences of one length, times `scale`."""

    length: int
    scale: float
    allowed: float  # queries, or inf
    width: int  # the numbers in an answer
    share: float  # of their variance, beyond an affine map's, that is not added noise
    long: bool

    @property
    def worth(self) -> float:
        """How many clean numbers an answer is as good as."""
        return self.width * self.share

    @property
    def drowned(self) -> bool:
        return self.share < 0.5

    @property
    def numbers(self) -> float:
        """The worth of all the answers that the setting allows."""
        return self.allowed * self.worth if self.worth else 0.0

    def scarce(self, parameters: int) -> bool:
        """Whether those answers are too few for any imitator, as far as counting can tell."""
        return self.numbers <= parameters * (SCARCE_IF_LONG if self.long else SCARCE)


def most_tactics(setting: Setting) -> int:
    return 2 if setting.allows(1) == math.inf else 4 + HALVINGS


def tactics_for(
    setting: Setting, target: Target, referee: Referee, parameters: int
) -> list[Tactic]:
    """The ordinary tactic first, and then those that might get more out of this setting."""
    domain = Domain(target.dim, setting.max_norm or math.inf)
    usual = min(referee.ordinary.length, setting.max_tokens or math.inf)

    def tactic(length: float, scale: float = 1.0) -> Tactic:
        n, share = int(length), 1.0
        if setting.noise:
            signal = referee.signal_at(n, scale, domain)
            share = (signal / math.hypot(signal, setting.noise)) ** 2
        width, long = target.seen(n) * target.outputs, n > usual and target.sees == "all"
        return Tactic(n, scale, setting.allows(n), width, share, long)

    tactics = [ordinary := tactic(usual)]
    if setting.coarseness > referee.signal:
        # Large inputs can lift the outputs out of the noise, or across rounding's steps.
        loud = tactic(usual, min(10 * setting.coarseness / referee.signal, LOUDEST))
        tactics += [loud] * (setting.decimals is not None or loud.worth > 2 * ordinary.worth)
    if setting.max_tokens and target.sees == "last" and usual > 2 and target.takes(2):
        tactics.append(tactic(2))  # the shortest that shows attention, and so the most answers
    # With only the last output, length adds no numbers, and matters only to a row that may hold.
    plenty = parameters * (SCARCE_IF_LONG if target.sees == "all" else SCARCE)
    if ordinary.allowed < math.inf and ordinary.numbers <= plenty:
        # The best length is the shortest whose answers are enough, so each half is tried.
        longest = min(target.longest, setting.max_tokens or math.inf)
        halves = [tactic(n) for i in range(HALVINGS, 0, -1) if (n := longest // 2**i) > usual]
        enough = 2 * max(parameters, ordinary.numbers / 2)
        tactics += [x for x in halves if x.numbers > enough] + [tactic(longest)] * (longest > usual)
    return tactics
