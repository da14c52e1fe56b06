"""A clear error for an optional library that is not installed."""

from importlib.util import find_spec

EXTRAS = {
    "distributed": "dask",
    "jinja2": "plot",
    "matplotlib": "plot",
    "onnxruntime": "onnx",
    "torch": "torch",
    "transformers": "pretrained",
}


def installed(library: str) -> bool:
    return find_spec(library) is not None


def require(*libraries: str, extra: str | None = None) -> None:
    for library in libraries:
        if not installed(library):
            raise ModuleNotFoundError(
                f"This needs {library}, which is not installed. "
                f'In a clone of headwise, run: pip install ".[{extra or EXTRAS[library]}]"',
                name=library,
            )
