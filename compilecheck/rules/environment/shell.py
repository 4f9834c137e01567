"""Writes commands for the installer and the shell that an environment uses."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from ...environment.facts import Host, Installer, System

_PACKAGE_MANAGERS = (
    (("debian", "ubuntu", "mint", "pop"), ("apt-get", "install", "-y")),
    (("fedora", "rhel", "red hat", "centos", "rocky", "alma", "amzn", "amazon"), ("dnf", "install", "-y")),
)


@dataclass(frozen=True)
class Shell:
    host: Host

    def line(self, *words: str) -> str:
        if self.host.system is not System.WINDOWS:
            return shlex.join(words)
        # No Windows path holds a double quote, and cmd.exe and PowerShell both take these.
        return " ".join(word if re.fullmatch(r"[\w.:/\\=+*-]+", word) else f'"{word}"' for word in words)

    def pip(self, *arguments: str, installer: Installer | None = None) -> str:
        if (installer or self.host.installer) is Installer.UV or self.host.installer is Installer.UV:
            verb, *rest = (argument for argument in arguments if argument != "-y")
            python = ("--python", self.host.executable) if self.host.executable != "python" else ()
            return self.line("uv", "pip", verb, *python, *rest)
        return self.line(self.host.executable, "-m", "pip", *arguments)

    def conda(self, verb: str, *arguments: str) -> str:
        prefix = ("--prefix", self.host.conda_prefix) if self.host.conda_prefix else ()
        return self.line(self.host.conda, verb, "--yes", *prefix, *arguments)

    def install(self, name: str) -> str:
        """Return the command that installs a package which has the same name on PyPI and in conda's channels."""
        return self.conda("install", name) if self.host.installer is Installer.CONDA else self.pip("install", name)

    def system_install(self, *, apt: str, dnf: str) -> str | None:
        """Return the system's install command. A log names no distribution, so the default is Debian, the commonest."""
        if self.host.system not in (System.LINUX, None):
            return None
        for names, manager in _PACKAGE_MANAGERS:
            if any(name in (self.host.distribution or "debian") for name in names):
                sudo = () if self.host.is_root else ("sudo",)
                return self.line(*sudo, *manager, apt if manager[0] == "apt-get" else dnf)
        return None

    def export(self, variable: str, value: str | None) -> str | None:
        if value is None or not variable.isidentifier():
            return None
        if self.host.system is System.WINDOWS:
            return f'set "{variable}={value}"'
        return f"export {variable}={shlex.quote(value)}"

    def unset(self, variable: str) -> str:
        return f"set {variable}=" if self.host.system is System.WINDOWS else f"unset {variable}"

    def remove_folder(self, folder: str) -> str:
        if self.host.system is System.WINDOWS:
            return f"(if exist {self.line(folder)} {self.line('rmdir', '/s', '/q', folder)})"
        return self.line("rm", "-rf", folder)

    def remove_files(self, *files: str) -> str:
        return self.line("del" if self.host.system is System.WINDOWS else "rm", *files)

    def move(self, source: str, destination: str) -> str:
        if self.host.system is System.WINDOWS:
            return self.line("move", source, destination)
        return self.line("mv", "-n", source, destination)


def in_turn(commands: Iterable[str | None]) -> str:
    return " && ".join(filter(None, commands))
