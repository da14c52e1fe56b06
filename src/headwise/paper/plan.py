"""The plan file: every query of a run, as CSV. See docs/format.md."""

import hashlib
import json
import math
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from headwise.arrays import Array, dyadic, lengths
from headwise.errors import FormatError
from headwise.learners.interpolation.schedule import BITS, MAX_HEADS, Schedule, query_size
from headwise.models.writing import write_whole
from headwise.precision import MAX_DIGITS
from headwise.probing.digits import digit_queries

MARK = "# headwise plan "
VERSION = 1
MAX_NUMBERS = 10**8  # about 2 GB of text
CHECKS = 16  # queries at each length and scale
WITNESSES = 4
REACH = 1000  # no size in a sound plan comes near this multiple of the expected one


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
    scale = float(np.sqrt(abs(t)) * np.sqrt(query_size(t) / d))  # their product may overflow
    batches = _extra_batches(d, scale, digits, rng)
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
            if not isinstance(about := json.loads(text), dict):
                raise ValueError("its first line holds no JSON object")
            if (version := _whole(about, "version", 1)) == VERSION:
                lines = (line for line in islice(file, 1, None) if line.strip())
                return _parse(about, _name(text), lines)
        except KeyError as error:
            raise FormatError(f"{path} is a damaged plan: its first line lacks {error}") from error
        except (json.JSONDecodeError, RecursionError) as error:
            raise FormatError(
                f"{path} is a damaged plan: its JSON is unreadable: {error}"
            ) from None
        except ValueError as error:
            raise FormatError(f"{path} is a damaged plan: {error}") from error
    raise FormatError(
        f"{path} is in plan format {version}, and this headwise reads up to {VERSION}. "
        "Upgrade headwise."
    )


def _extra_batches(
    d: int, scale: float, digits: int, rng: np.random.Generator
) -> dict[str, list[Array]]:
    """The queries that are not the schedule's, by their role."""

    def draw(count: int, length: int, size: float) -> Array:
        return dyadic(size * rng.standard_normal((count, length, d)), size, BITS)

    # Repeating a sequence leaves attention's answer alone, so these expose misplaced answers.
    witness = draw(WITNESSES, 2, scale)
    return {
        "noise": digit_queries(d, scale, digits, rng),
        "witness": [witness, np.tile(witness, (1, 2, 1))],
        "check": [draw(CHECKS, n, size * scale) for size in (1, 2, 8) for n in (3, 8)],
    }


def _name(text: str) -> str:
    return "q" + hashlib.sha256(text.encode()).hexdigest()[:8]


def _lines(name: str, sequences: Iterable[Array]) -> Iterator[str]:
    for number, x in enumerate(sequences, 1):
        yield ",".join([f"{name}-{number}", str(len(x)), *map(_exactly, x.ravel().tolist())])


@lru_cache(2**16)
def _exactly(x: float) -> str:
    # The shortest repr means another number to a reader with more than 53 bits.
    return f"{Decimal(x):f}"


def _parse(about: dict[str, Any], name: str, lines: Iterable[str]) -> Plan:
    schedule, scale = _schedule(about), about["scale"]
    size = math.sqrt(np.abs(schedule.U).max()) * math.sqrt(np.abs(schedule.Q).max())
    if type(scale) not in (int, float) or not size / REACH < scale < size * REACH:
        raise _wrong(about, "scale", "a number near the size of its queries")
    bounded, digits = _flag(about, "bounded"), _whole(about, "digits", 1, MAX_DIGITS)
    queries = _whole(about, "queries", len(schedule), MAX_NUMBERS)
    scheduled = chain.from_iterable(schedule.batches())
    extras, rows, count, tokens, largest = [], {}, 0, 0, 0.0
    for count, line in enumerate(lines, 1):
        x = _query(line, name, count, schedule.dim)
        if count <= queries - len(schedule):
            if np.abs(x).max() > REACH * scale:
                raise ValueError(f"the numbers in row {count} do not fit its 'scale'")
            extras.append(x)
        elif count <= queries and not np.array_equal(x, next(scheduled)):
            raise ValueError(f"the numbers in row {count} have been changed")
        rows[fingerprint(x)] = count - 1
        tokens, largest = tokens + len(x), max(largest, float(lengths(x).max()))
    if count != queries:
        raise ValueError(f"it has {count} queries of {queries}")
    roles = _roles(about, extras, _extra_batches(1, 1.0, digits, np.random.default_rng(0)))
    return Plan(name, schedule, bounded, digits, scale, roles, extras, rows, count, tokens, largest)


def _schedule(about: dict[str, Any]) -> Schedule:
    U, Q = _directions(about, "U"), _directions(about, "Q")
    d = len(U)
    if U.shape != (d, d) or Q.shape not in ((d, d), (d + 1, d)):
        raise ValueError(f"'U' and 'Q' have the shapes {U.shape} and {Q.shape}, which do not fit")
    heads, direct = _whole(about, "heads", 0, MAX_HEADS), _flag(about, "direct")
    if len(Q) > d and not direct:
        raise _wrong(about, "direct", "true in an affine plan")
    return Schedule(
        U, Q, heads, direct, None if about["rank"] is None else _whole(about, "rank", 0)
    )


def _directions(about: dict[str, Any], key: str) -> Array:
    with suppress(OverflowError, TypeError, ValueError):
        A = np.array(about[key], float)
        if A.ndim == 2 and np.abs(A).max() < 1e300 and np.linalg.matrix_rank(A) == A.shape[1]:
            return A
    raise _wrong(about, key, "a finite matrix of full rank")


def _query(line: str, name: str, number: int, dim: int) -> Array:
    label, *cells = line.strip().split(",")
    if label != f"{name}-{number}":
        raise ValueError(f"row {number} has the id {label[:40]!r}, not {name}-{number}")
    with suppress(ValueError):
        length, *numbers = cells
        x = np.array(numbers, float)
        if 0 < len(x) == int(length) * dim and np.isfinite(x).all():
            return x.reshape(-1, dim)
    raise ValueError(f"row {number} is not a length n and n tokens of {dim} finite numbers")


def _roles(
    about: dict[str, Any], extras: list[Array], like: dict[str, list[Array]]
) -> dict[str, list[list[int]]]:
    """The roles, if they share out the extra rows in batches of the sizes and lengths in `like`."""
    roles = about["roles"]
    expected = {role: [[X.shape[1]] * len(X) for X in group] for role, group in like.items()}
    with suppress(IndexError, KeyError, TypeError):
        found = {role: [[len(extras[i]) for i in rows] for rows in roles[role]] for role in like}
        used = sorted(i for role in like for rows in roles[role] for i in rows)
        if found == expected and used == list(range(len(extras))):
            return {role: roles[role] for role in like}
    raise ValueError(f"its 'roles' do not describe its first {len(extras)} rows")


def _whole(about: dict[str, Any], key: str, least: int, most: float = math.inf) -> int:
    if type(value := about[key]) is not int or not least <= value <= most:
        limit = f" to {most}" if most < math.inf else ""
        raise _wrong(about, key, f"a whole number from {least}{limit}")
    return value


def _flag(about: dict[str, Any], key: str) -> bool:
    if not isinstance(value := about[key], bool):
        raise _wrong(about, key, "true or false")
    return value


def _wrong(about: dict[str, Any], key: str, expected: str) -> ValueError:
    return ValueError(f"{key!r} must be {expected}, not {reprlib.repr(about[key])}")
