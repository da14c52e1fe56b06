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


def require(*libraries: str) -> None:
    for library in libraries:
        if find_spec(library) is None:
            raise ModuleNotFoundError(
                f"This needs {library}, which is not installed. "
                f'In a clone of headwise, run: pip install ".[{EXTRAS[library]}]"',
                name=library,
            )
