"""Defines the facts that are known of an environment. `None` always means "not known", never "absent"."""

import enum
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import Version

from ..model.env_checks import Gpu, Vendor


class Installer(enum.Enum):
    PIP = "pip"
    UV = "uv"
    CONDA = "conda"


class System(enum.Enum):
    LINUX = "Linux"
    WINDOWS = "Windows"
    MACOS = "Darwin"


@dataclass(frozen=True)
class Python:
    version: Version
    free_threaded: bool = False


@dataclass(frozen=True)
class Torch:
    version: Version
    vendor: Vendor | None = None
    toolkit: str | None = None
    """torch was built with this CUDA or ROCm release."""
    pin: Requirement | None = None
    """torch's metadata requires this triton."""
    refuses_python: Version | None = None
    """This is the first Python on which torch's source refuses to compile."""

    @property
    def is_for_gpu(self) -> bool:
        return self.vendor not in (None, Vendor.CPU)


@dataclass(frozen=True)
class Provider:
    """Describes a distribution that installs the package `triton`."""

    name: str
    version: Version
    installer: Installer | None = None
    folder: str | None = None
    """Its files belong in this `triton` folder."""
    recorded: int = 0
    """Its RECORD lists this many Python files in that folder."""
    intact: int = 0
    absent: int = 0

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class MissingName:
    """Describes an unguarded import in torch's source that the installed triton cannot satisfy."""

    module: str
    name: str | None
    file: str
    line: int
    on_every_device: bool


@dataclass(frozen=True)
class Package:
    """Describes what `import triton` would load."""

    path: str
    is_whole: bool
    """It has triton's own parts, and is not merely something of that name."""
    is_installed: bool
    """It lies in a site-packages folder, not among the user's files."""
    version: Version | None = None
    backends: tuple[str, ...] = ()
    missing_names: tuple[MissingName, ...] = ()


@dataclass(frozen=True)
class Tool:
    """Describes a program, library or header that was looked for."""

    sought: str
    """This says in words what was looked for, or where."""
    path: str | None = None
    version: str | None = None
    trouble: str | None = None
    """This says why the tool cannot be used, although it is there."""
    variable: str | None = None
    """This environment variable chose the tool."""

    @property
    def works(self) -> bool:
        return self.path is not None and self.trouble is None

    @property
    def evidence(self) -> str:
        if self.path is None:
            return f"not found: {self.sought}"
        return f"{self.path} {self.trouble}" if self.trouble else " ".join(filter(None, (self.path, self.version)))


@dataclass(frozen=True)
class Assembler:
    """Describes the ptxas that triton would use for one GPU."""

    gpu: Gpu
    path: str
    variable: str
    knows_gpu: bool
    alternative: str | None = None
    """This other ptxas on the machine does support the GPU."""


@dataclass(frozen=True)
class Tools:
    """A tool that is `None` was not looked for, because nothing installed would use it."""

    cxx: Tool | None = None
    cc: Tool | None = None
    spare_cxx: str | None = None
    """This compiler on PATH can replace the chosen one, if that does not work."""
    python_headers: Tool | None = None
    ninja: Tool | None = None
    setuptools: Tool | None = None
    nvcc: Tool | None = None
    spare_cuda_home: str | None = None
    """This CUDA toolkit is of the major release that torch was built with."""
    libcuda: Tool | None = None
    assemblers: tuple[Assembler, ...] = ()
    lld: Tool | None = None
    hip_runtime: Tool | None = None


@dataclass(frozen=True)
class Cache:
    owner: str
    variable: str
    path: str
    trouble: str | None = None
    """This says why the folder cannot be written, or run from."""
    alternative: str | None = None
    torn: tuple[str, ...] = ()
    read_whole: bool = True


@dataclass(frozen=True)
class Library:
    """Describes an installed distribution that holds kernels, or code linked against torch."""

    name: str
    version: str
    modules: tuple[str, ...]
    binaries: tuple[str, ...] = ()
    installer: Installer | None = None
    needs_torch: Requirement | None = None


@dataclass(frozen=True)
class Host:
    """Holds the facts that are needed to write a shell command for the machine."""

    system: System | None = None
    distribution: str | None = None
    """This holds the names of the Linux distribution and of those it is like, in lower case."""
    installer: Installer = Installer.PIP
    executable: str = "python"
    conda: str = "conda"
    conda_prefix: str | None = None
    is_root: bool = False
    is_systems_python: bool | None = None


@dataclass(frozen=True)
class Environment:
    host: Host = Host()
    python: Python | None = None
    torch: Torch | None = None
    providers: tuple[Provider, ...] = ()
    lists_every_provider: bool = False
    package: Package | None = None
    gpus: tuple[Gpu, ...] | None = None
    tools: Tools = Tools()
    caches: tuple[Cache, ...] = ()
    libraries: tuple[Library, ...] = ()
    is_local: bool = False
    """Its files were read, so a `package` of `None` means that there is none."""

    @property
    def providers_in_use(self) -> tuple[Provider, ...]:
        """Return the providers that share the imported folder, starting with the one that owns most of its files."""
        if not self.is_local:
            return self.providers
        sharing = (provider for provider in self.providers if self.package and provider.folder == self.package.path)
        return tuple(sorted(sharing, key=lambda provider: -provider.intact / max(provider.recorded, 1)))

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus)
