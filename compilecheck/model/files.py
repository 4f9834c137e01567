"""Reads and writes the settings and result files that users name."""

import os
import shutil
from pathlib import Path

from .errors import UsageError
from .request import format_size


def encoding_of(head: bytes) -> str:
    """Return the encoding that a byte order mark names, or else UTF-8."""
    import webencodings  # the worker imports this module too, and has only torch

    return str(webencodings.decode(head, "utf-8")[1].codec_info.name)


def require_within(size: int, name: str, limit: int) -> None:
    if size > limit:
        raise UsageError(f"{name} is larger than the limit of {format_size(limit)}B.")


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read `{path}`: {error.strerror}.") from None
    require_within(len(content), f"`{path}`", limit)
    return (
        content.decode(encoding_of(content), "replace").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    )


def require_writable(output: Path | None, option: str = "--output") -> None:
    """Raise `UsageError` unless the output can be written. Call it before the work, so that no result is lost."""
    if output is None:
        return
    if output.is_dir():
        raise UsageError(f"{option}: `{output}` is a folder.")
    if output.suffix.lower() in (".py", ".pt", ".toml") and output.exists():
        raise UsageError(f"{option}: `{output}` looks like one of the inputs, and would be overwritten.")
    if not output.parent.is_dir():
        raise UsageError(f"{option}: there is no folder `{output.parent}`.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise UsageError(f"{option}: `{output}` cannot be written.")


def require_output(output: Path | None, baseline: Path | None, option: str = "--output") -> None:
    require_writable(output, option)
    if output and baseline and output.resolve() == baseline.resolve():
        raise UsageError(f"{option}: `{output}` is the baseline, and would be overwritten.")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file so that it has the old content or the new, even after a crash. Keep a link and the mode."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write `{path}`: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
