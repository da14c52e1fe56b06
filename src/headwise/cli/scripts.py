"""The object that `file.py:a.b.0.c` names."""

import re
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headwise.errors import OracleError

Runner = Callable[[Path], dict[str, Any]]


def run_script(file: Path) -> dict[str, Any]:
    """Run a file, and return its names."""
    sys.path.insert(0, str(file.resolve(strict=True).parent))  # as `python file.py` does
    try:
        return runpy.run_path(str(file))
    except SystemExit as error:
        raise OracleError(
            f"Running {file} called sys.exit({error.code!r}). Put what it does as a program "
            'under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise OracleError(f"Running {file} raised {error!r}.") from error


def named_in_script(target: str, run: Runner = run_script, classes: bool = False) -> object:
    file, _, name = target.rpartition(":")
    if ".py:" not in target or not name:
        example = "MyLearner" if classes else "oracle"
        raise ValueError(f"name the callable in the file, as in {target.rstrip(':')}:{example}")
    steps = name.split(".")
    if not all(steps) or "[" in name or "(" in name:
        raise ValueError(f"{name!r} must be names and indices with dots between, as in a.b.0.c")
    names = run(Path(file))
    if steps[0] not in names:
        raise ValueError(f"{file} has no callable named {steps[0]!r}")
    found = names[steps[0]]
    for count, step in enumerate(steps[1:], 1):
        try:
            found = _part(found, step)
        except Exception as error:  # a property or `__getitem__` may raise anything
            raise ValueError(
                f"{file}:{'.'.join(steps[:count])}, of type {type(found).__name__}, "
                f"has no part {step!r}: {error!r}"
            ) from error
    if isinstance(found, type) and not classes:
        raise ValueError(
            f"{target} is a class, and an instance is needed. Add a line such as "
            f"`layer = {found.__name__}(...)` to the file, and name {file}:layer."
        )
    return found


def _part(owner: Any, step: str) -> object:
    if isinstance(owner, Mapping) and step in owner:  # before attributes, as a key may be "values"
        return owner[step]
    if re.fullmatch(r"-?\d+", step) and not hasattr(owner, step):
        return owner[int(step)]
    return getattr(owner, step)
