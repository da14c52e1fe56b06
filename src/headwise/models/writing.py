"""Writing a file whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace `path` in one step, so that a failure leaves what was there."""
    with _draft_for(path) as draft:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):  # first, so that a private file stays private
                shutil.copymode(path, draft)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(os.path.realpath(path))


def try_writing(path: Path) -> None:
    """Raise now if `write_whole` could not start, and leave nothing behind."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file to write", str(path))
    # Not `tempfile`: on Windows it takes a refusal for a name in use, and tries other names.
    with _draft_for(path) as draft:
        draft.touch(exist_ok=False)


@contextmanager
def _draft_for(path: Path) -> Iterator[Path]:
    """An unused name beside the file that `path` leads to. Errors name `path` in its place."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(errno.EINVAL, "Is a device, pipe or socket; name an ordinary file", str(path))
    draft = Path(os.path.realpath(path)).with_name(f".headwise-{secrets.token_hex(8)}.part")
    try:
        yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):  # it is gone or was never made, and the first error matters more
            draft.unlink()
