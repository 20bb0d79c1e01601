"""Writing a file so that readers see either the old one or the whole new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emvb.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that takes the place of `path` if the block succeeds.

    A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    target = Path(path).expanduser()
    try:
        if target.is_char_device() or target.is_fifo():
            # A terminal or a pipe has no contents to protect, and must stay what it is.
            yield target
            return
        target = target.resolve()
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        temporary = target.with_name(f".emvb-{secrets.token_hex(8)}{target.suffix}")
        # Unlike the files of `tempfile`, which are private, this one follows the umask.
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
