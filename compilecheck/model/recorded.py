"""Describes the calls that `survey` records, and the files that hold them."""

import enum
import json
import os
import re
from dataclasses import dataclass

from .audit import KernelKind
from .codec import encode
from .request import CompileOptions

FORMAT = 1
MANIFEST, HEADER, ARGUMENTS, RESULTS = "compilecheck-calls.json", "call.json", "arguments.json", "results.json"
CALL, DRAFT, REACHED = ".call", ".call-draft", ".reached"
OPS = "torch:ops."
"""The name of an op that no module of the package binds begins with this."""

SURVEY_VARIABLE = "COMPILECHECK_SURVEY"
"""Under `survey`, this variable names the package."""

_SHARE_OF_ONE_CALL = 8
_NO_LIBRARY_CODE = re.compile(r"tests?|test_.*|.*_test|conftest|setup|__main__")


class Novelty(str, enum.Enum):
    """Says how a call differs from those of its function that are kept already."""

    KIND = "kind"
    NUMBERS = "numbers"
    SIZE = "size"


PLACES = {Novelty.KIND: 6, Novelty.NUMBERS: 3, Novelty.SIZE: 3}
MOST_CALLS = sum(PLACES.values())


@dataclass(frozen=True)
class Kernel:
    target: str
    kind: KernelKind
    name: str
    """Findings and call paths know it by this name."""


@dataclass(frozen=True)
class Header:
    """Describes one recorded call, which is a call of a kernel or of the package's function that led to it."""

    function: str
    kernels: tuple[Kernel, ...]
    modules: tuple[str, ...]
    """Importing these modules defines the function."""
    is_entry: bool
    """Code outside the package made the call, so it could also have made a variation of it."""
    needs_gradients: bool
    no_grad: bool
    autocast: str | None
    kind: str
    """Calls with the same dtypes, ranks, layouts and flags have the same text here."""
    elements: int
    """The tensors among the arguments have this many in all."""
    not_saved: str | None = None
    """The file holds no values, for this reason."""


@dataclass(frozen=True)
class Reached:
    """A function of the package has run."""

    target: str
    kernel: Kernel | None = None
    """It is an op or an `autograd.Function`, and it ran outside any other kernel."""
    has_more_calls: bool = False
    """A call of a new kind, or with new numbers, found no place."""

    def to_line(self) -> bytes:
        return json.dumps(encode(self)).encode() + b"\n"


@dataclass(frozen=True)
class RecordingPlan:
    """Tells each process of the command what to record, and how to check a call that it cannot save."""

    package: str
    folder: str
    run: str
    """Each file of this run begins with this name. A later run has a name that sorts after it."""
    most_bytes: int
    options: CompileOptions
    adapt: tuple[str, ...]
    seconds: float

    @property
    def most_bytes_of_a_call(self) -> int:
        return self.most_bytes // _SHARE_OF_ONE_CALL

    def path(self, ending: str) -> str:
        return os.path.join(self.folder, self.run + ending)


def belongs_to(package: str, module: object) -> bool:
    """Return whether the module is part of the package. Its tests and scripts count as its callers."""
    if not isinstance(module, str) or not f"{module}.".startswith(f"{package}."):
        return False
    return not any(map(_NO_LIBRARY_CODE.fullmatch, module[len(package) :].split(".")))
