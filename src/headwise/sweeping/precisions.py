"""How exactly a hidden layer answers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from headwise.arguments import whole_digits
from headwise.arrays import Array, rounded_to

TYPES = {
    "float64": ("fp64", "f64", "double", "float"),
    "float32": ("fp32", "f32", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "binary64": (),  # the paper's: the exact answer, rounded once to a float64
}
BINARY64_DIGITS = 30  # so many that rounding them is rounding the exact answer
MOST_DECIMALS = 99  # NumPy rounds by way of a power of ten, which must not overflow


@dataclass(frozen=True)
class Precision:
    name: str
    digits: int | None = None  # significant ones, if the layer is computed in long numbers
    decimals: int | None = None
    noise: float = 0.0

    @property
    def dtype(self) -> str:
        """The type of the layer's weights, and of its arithmetic unless `digits` is set."""
        return "float32" if self.name == "float32" else "float64"

    def coarsened(self, answers: Array, rng: np.random.Generator) -> Array:
        if self.name in ("float16", "binary64"):
            return answers.astype(np.float16 if self.name == "float16" else np.float64)
        if self.name == "bfloat16":
            return rounded_to(answers, self.name)
        if self.decimals is not None:
            return answers.round(self.decimals)
        return np.asarray(rng.normal(answers, self.noise)) if self.noise else answers


def precision_of(given: object) -> Precision:
    """From a name, a NumPy or torch type, or a number of digits."""
    text = f"{given} digits" if isinstance(given, Integral) else getattr(given, "__name__", given)
    text = re.sub(r"^(torch|numpy|np)\.|[\s_=:]", "", str(text).lower())
    for name, aliases in TYPES.items():
        if text in (name, *aliases):
            return Precision(name, BINARY64_DIGITS if name == "binary64" else None)
    if match := re.fullmatch(r"(\d+)-?digits?", text):
        return Precision(f"{int(match[1])} digits", digits=whole_digits(int(match[1])))
    if (match := re.fullmatch(r"(\d+)-?decimals?", text)) and int(match[1]) <= MOST_DECIMALS:
        return Precision(f"{int(match[1])} decimals", decimals=int(match[1]))
    with suppress(ValueError):
        if text.startswith("noise") and 0 < (noise := float(text.removeprefix("noise"))) < np.inf:
            return Precision(f"noise {noise:.15g}", noise=noise)
    raise ValueError(
        f"{given!r} is not a precision. Choose from {', '.join(TYPES)}, "
        "or write one such as '180 digits', '6 decimals' or 'noise 1e-4'."
    )
