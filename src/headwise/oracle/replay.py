"""Answering from a checkpoint where it can, and adding the other answers to it."""

from collections.abc import Callable, Iterator

import numpy as np

from headwise.arrays import Array
from headwise.oracle import spot_checks
from headwise.oracle.calls import joined, not_finite
from headwise.oracle.checkpoint import Checkpoint, keys_of
from headwise.oracle.ledger import Ledger

Fresh = Callable[[Array], Iterator[Array]]  # the oracle's own answers, counted, batch by batch


class Replay:
    """Until it has a `store`, every answer is fresh and nothing is kept.

    The check's answers are always fresh, since stored ones may be those of an older layer.
    """

    def __init__(self, ledger: Ledger, labels: bool) -> None:
        self.store: Checkpoint | None = None
        self.exact = True  # whether the oracle repeated the store's spot checks bit for bit
        self.stages: set[str] = set()  # those that have been given stored answers
        self._ledger, self._rows = ledger, spot_checks.LABEL_ROWS if labels else spot_checks.ROWS
        self._spot_check: str | None = "first"

    @property
    def stale(self) -> bool:
        """Whether a learner has been given answers from an earlier run."""
        return bool(self.stages - {"probe"})

    def spot_check_next(self, name: str) -> None:
        """Keep some of the next queries whole, so that a resumed run can ask them again."""
        self._spot_check = name

    def record_noise(self, floor: float, relative: float) -> None:
        """Store how far the same oracle's answers may differ."""
        if self.store:
            self.store.note("noise", {"floor": floor, "relative": relative})

    def answers(self, X: Array, fresh: Fresh) -> Array:
        if not self.store:
            return joined(list(fresh(X)))
        if not (name := self._spot_check):
            return self._recalled(self.store, X, fresh)
        count = min(self._rows, len(X))
        kept, self._spot_check = X[some := np.arange(count) * len(X) // count], None
        answers = self._recalled(self.store, X, fresh)
        spot_checks.keep(self.store, name, kept, answers[some])
        return answers

    def _recalled(self, store: Checkpoint, X: Array, fresh: Fresh) -> Array:
        if self._ledger.stage == "check":
            return joined(list(fresh(X)))
        keys, missing = keys_of(X), np.arange(len(X))
        if found := list(store.recall(keys)):
            self.stages.add(self._ledger.stage)
            replayed = np.concatenate([rows for rows, _ in found])
            missing = np.setdiff1d(missing, replayed)
            self._ledger.uncounted -= len(self._ledger.count(X[replayed]))
            if self._ledger.observed:
                self._ledger.observe(X[replayed], joined([answers for _, answers in found]))
            self._ledger.report()
        for answers in fresh(X[missing] if found else X):
            rows, missing = np.split(missing, [len(answers)])
            # NaN may be a passing fault, which must not be replayed for ever.
            if (good := ~not_finite(answers)).any():
                store.add(keys[rows[good]], answers if good.all() else answers[good])
            found.append((rows, answers))
        order, parts = zip(*found, strict=True)
        whole, rows = joined(list(parts)), np.concatenate(order)
        return whole if (np.diff(rows) > 0).all() else np.asarray(whole[np.argsort(rows)])
