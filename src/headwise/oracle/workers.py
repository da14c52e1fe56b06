"""Running tasks on a user's executor. The oracle goes to each worker once, and stays there."""

import io
import os
import pickle
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from flint import arb

from headwise.errors import HeadwiseError, OracleError, Setback
from headwise.oracle.calls import Caller

KEPT = 4  # oracles that a worker holds, for runs that share a cluster
ABSENT = "this worker does not have the oracle"

_own: dict[str, Caller] = {}  # this process's runs, which its threads need no copy of
_received: dict[str, Caller] = {}
_lock = threading.Lock()


@contextmanager
def _executor_errors() -> Iterator[None]:
    try:
        yield
    except (HeadwiseError, Setback):
        raise
    except Exception as error:
        raise OracleError(
            f"The executor failed, as when a worker died or it was shut down: {error!r}. "
            "A `checkpoint` keeps the answers so far."
        ) from error


@dataclass
class _Task:
    future: Future[Any]
    call: tuple[Any, ...]
    repeated: bool = False

    @property
    def refused(self) -> bool:
        if not self.future.done() or self.future.exception():
            return False
        return isinstance(result := self.future.result(), str) and result == ABSENT


def as_executor(given: object) -> Executor:
    executor = given.get_executor() if hasattr(given, "get_executor") else given  # a Dask client
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor or a Dask client, not {given!r}"
        )
    return executor


class Workers:
    """Pickle serves here only as every executor uses it: between one user's own processes."""

    def __init__(self, executor: Executor, caller: Caller) -> None:
        executor = as_executor(executor)
        self._executor, self._caller, self._token = executor, caller, secrets.token_hex(16)
        self.count, self._sent, self._number = worker_count(executor), False, 0

    def __enter__(self) -> Self:
        _own[self._token] = self._caller
        return self

    def __exit__(self, *_: object) -> None:
        del _own[self._token]

    def map(self, task: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """`task(caller, *each)` in order. Only a few are made ahead, so memory stays bounded."""
        pending: deque[_Task] = deque()
        # A failed run leaves these few to finish. If they were cancelled and a worker then died,
        # Python 3.11's process pool would hang at shutdown.
        for each in arguments:
            with _executor_errors():
                pending.append(_Task(self._submit(None, task, *each), (task, *each)))
            if len(pending) >= 2 * self.count:
                yield self._next_result(pending)
        while pending:
            yield self._next_result(pending)

    @_executor_errors()
    def _next_result(self, pending: deque[_Task]) -> Any:
        while True:
            running = [item.future for item in pending if not item.future.done()]
            if refused := [item for item in pending if item.refused]:
                self._send_again(refused, bool(running))
            elif pending[0].future not in running:
                return pending.popleft().future.result()
            else:
                wait(running, return_when=FIRST_COMPLETED)

    def _send_again(self, refused: list[_Task], others_busy: bool) -> None:
        """Resubmit tasks that reached a worker without the oracle, and send the oracle along.

        No executor lets us pick a worker. But while the others are busy, a new one is next.
        """
        payload = None
        if not self._sent:
            self._sent = True
            for sent in [self._submit(self._payload, _pause) for _ in range(self.count)]:
                sent.result()
        elif others_busy or refused[0].repeated:
            payload = self._payload
        for item in refused:
            item.future, item.repeated = self._submit(payload, *item.call), True
            payload = None

    def _submit(self, payload: bytes | None, *call: Any) -> Future[Any]:
        self._number += 1  # or Dask would merge equal calls, and so hide a random oracle
        return self._executor.submit(_run, self._token, self._number, payload, *call)

    @cached_property
    def _payload(self) -> bytes:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(self._caller))
        except Exception as error:
            raise OracleError(
                f"The oracle cannot be sent to a worker: {error!r}. Use threads, or have it open "
                "its files and connections on its first call."
            ) from error


def _run(token: str, _: int, payload: bytes | None, task: Callable[..., Any], *each: Any) -> Any:
    with _lock:
        if token not in _own and token not in _received:
            if payload is None:
                return ABSENT
            try:
                _received[token] = pickle.loads(payload)
            except Exception as error:
                raise OracleError(f"A worker cannot load the oracle: {error!r}.") from error
            for old in list(_received)[:-KEPT]:
                del _received[old]
        caller = _own.get(token) or _received[token]
    return task(caller, *each)


def _pause(_: Caller) -> None:
    time.sleep(0.05)  # so that the next copy of the oracle goes to another worker


def worker_count(executor: Any) -> int:
    """How many tasks the executor runs at once. `Executor` has no public way to ask."""
    if client := getattr(executor, "_client", None):
        return max(sum(client.nthreads().values()), 1)
    return int(getattr(executor, "_max_workers", None) or os.cpu_count() or 1)


class _BallPickler(pickle.Pickler):
    def reducer_override(self, x: object) -> Any:
        if isinstance(x, arb):
            return arb, (tuple(map(int, x.mid().man_exp())) if x.is_finite() else "nan",)
        return NotImplemented


def freeze(value: object) -> bytes:
    """For `thaw`. flint's balls cannot be pickled, so their midpoints go in their place."""
    _BallPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


thaw = pickle.loads
