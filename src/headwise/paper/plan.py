"""The plan file: every query of a run, as CSV. See docs/format.md."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from headwise.arrays import Array, dyadic, lengths
from headwise.errors import FormatError
from headwise.learners.interpolation.schedule import BITS, Schedule, query_size
from headwise.models.files import write_whole
from headwise.probing.digits import digit_queries

MARK = "# headwise plan "
VERSION = 1
MAX_NUMBERS = 10**8  # about 2 GB of text
CHECKS = 16  # queries at each length and scale
WITNESSES = 4


@dataclass(frozen=True)
class Plan:
    name: str  # starts each query's id
    schedule: Schedule
    bounded: bool  # the schedule's head count is a bound, and may not be reached
    digits: int  # the most that the noise queries can measure
    scale: float
    roles: dict[str, list[list[int]]]  # the rows in each batch that is not the schedule's
    extras: list[Array]  # those rows' tokens
    rows: dict[bytes, int]  # each query's row, by its fingerprint
    count: int
    tokens: int
    largest_norm: float

    def batches(self, role: str) -> list[Array]:
        return [np.array([self.extras[row] for row in rows]) for rows in self.roles[role]]


def fingerprint(sequence: Array) -> bytes:
    return hashlib.blake2b((sequence + 0.0).tobytes(), digest_size=16).digest()


def write_plan(
    path: Path, schedule: Schedule, bounded: bool, digits: int, t: float, rng: np.random.Generator
) -> int:
    """Write the schedule's queries, with those that measure noise and check the result."""
    d = schedule.dim
    if (numbers := len(schedule) * (schedule.heads + 2) * d) > MAX_NUMBERS:
        raise ValueError(
            f"the plan would hold about {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}; "
            "call headwise.recover from Python instead"
        )
    scale = float(np.sqrt(abs(t) * query_size(t) / d))

    def draw(count: int, length: int, size: float) -> Array:
        return dyadic(size * rng.standard_normal((count, length, d)), size, BITS)

    witness = draw(WITNESSES, 2, scale)
    batches = {
        "noise": digit_queries(d, scale, digits, rng),
        "witness": [witness, np.tile(witness, (1, 2, 1))],
        "check": [draw(CHECKS, n, size * scale) for size in (1, 2, 8) for n in (3, 8)],
    }
    extras = [x for group in batches.values() for X in group for x in X]
    # Shuffled, so that answers to another plan do not give the witnesses equal answers.
    order = np.random.default_rng(list(fingerprint(schedule.U))).permutation(len(extras))
    places = iter(np.argsort(order).tolist())
    roles = {role: [[next(places) for _ in X] for X in group] for role, group in batches.items()}
    count = len(extras) + len(schedule)
    about = {
        "version": VERSION,
        "queries": count,
        "U": schedule.U.tolist(),
        "Q": schedule.Q.tolist(),
        "heads": schedule.heads,
        "bounded": bounded,
        "direct": schedule.direct,
        "rank": schedule.rank,
        "digits": digits,
        "scale": scale,
        "roles": roles,
    }
    text = json.dumps(about)
    sequences = chain((extras[i] for i in order), chain.from_iterable(schedule.batches()))
    lines = chain([MARK + text, "id,length,tokens"], _lines(_name(text), sequences))
    write_whole(path, (f"{line}\n".encode() for line in lines))
    return count


def read_plan(path: Path) -> Plan:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if file.read(len(MARK)) != MARK:
            raise FormatError(f"{path} is not a plan as `headwise plan` wrote it")
        try:
            text = file.readline().strip()
            version = json.loads(text)["version"]
            if version == VERSION:
                return _parse(text, (line for line in islice(file, 1, None) if line.strip()))
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is a damaged plan: {error}") from error
    raise FormatError(
        f"{path} is in plan format {version}, and this headwise reads up to {VERSION}. "
        "Upgrade headwise."
    )


def _name(text: str) -> str:
    return "q" + hashlib.sha256(text.encode()).hexdigest()[:8]


def _lines(name: str, sequences: Iterable[Array]) -> Iterator[str]:
    for number, x in enumerate(sequences, 1):
        yield ",".join([f"{name}-{number}", str(len(x)), *map(_exactly, x.ravel().tolist())])


@lru_cache(2**16)
def _exactly(x: float) -> str:
    # The shortest repr means another number to a reader with more than 53 bits.
    return f"{Decimal(x):f}"


def _parse(text: str, lines: Iterable[str]) -> Plan:
    about, name = json.loads(text), _name(text)
    U, Q = np.array(about["U"], float), np.array(about["Q"], float)
    schedule = Schedule(U, Q, about["heads"], about["direct"], about["rank"])
    extras, rows, count, tokens, largest = [], {}, 0, 0, 0.0
    for count, line in enumerate(lines, 1):
        label, length, *numbers = line.split(",")
        if label != f"{name}-{count}":
            raise ValueError(f"row {count} has the id {label!r}, not {name}-{count}")
        x = np.array(numbers, float).reshape(int(length), schedule.dim)
        rows[fingerprint(x)] = count - 1
        tokens, largest = tokens + len(x), max(largest, float(lengths(x).max()))
        if count <= about["queries"] - len(schedule):
            extras.append(x)
    if count != about["queries"]:
        raise ValueError(f"it has {count} queries of {about['queries']}")
    described = (about[key] for key in ("bounded", "digits", "scale", "roles"))
    bounded, digits, scale, roles = described
    return Plan(name, schedule, bounded, digits, scale, roles, extras, rows, count, tokens, largest)
