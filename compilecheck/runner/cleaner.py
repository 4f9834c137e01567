"""Starts a process that cleans up after the command if that is killed, which the command cannot do itself."""

import contextlib
import os
import subprocess
from pathlib import Path

_SCRIPT = """
while read -r line; do last=$line; done
[ "$last" = dismissed ] && exit
[ -n "$last" ] && kill -KILL "$last"
rm -rf -- "$1"
"""


class Cleaner:
    """Kills the program and removes the folder if the command ends without dismissing it."""

    def __init__(self, folder: Path) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if os.name == "posix":
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "sh", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env={"PATH": os.pathsep.join((os.defpath, os.environ.get("PATH", "")))},
                start_new_session=True,  # it has to outlive a SIGKILL to our whole group
            )

    def __enter__(self) -> "Cleaner":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._tell("dismissed")
        if self._process:
            self._process.communicate()

    def guard(self, program: int | None) -> None:
        self._tell(str(program or ""))

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):  # it has been killed
                self._process.stdin.write(f"{line}\n".encode())
