"""Lists the reasons why `fix` leaves a finding as it is."""

import dataclasses
import enum

from ..model.report import Finding


class Reason(enum.Enum):
    """Each value is the template of the words that follow "`fix` leaves this:"."""

    UNKNOWN = "no safe change is known for it"
    INSTALLED = "no line of this project leads to it, and installed packages are never edited"
    TRAINING_STEP = "it is torch's own part of training, which no op can hold"
    NOT_REPRODUCIBLE = "two equal calls of the original give different results, so a change could not be proved"
    CALL_DROPPED = "compiled code leaves out the call of `{op}`"
    RESULTS_DIFFER = "{how}, on {call}, {difference}"
    DOES_NOT_RUN = "with the change, {problem}"
    BROKEN_ENVIRONMENT = "no change can be proved while {fault}. Run `compilecheck env`, or choose a `--backend`"
    NEW_FINDING = "the change leads to {rule}: {message}"
    NOT_REMOVED = "the change does not remove it"
    NOT_SAMPLED = "it could not be run on copies of its arguments: {cause}"
    NEEDS_COMPILECHECK = "the faster wrapper is compilecheck's, and the change is to need only torch"
    NEEDS_ADAPT = "the code is inside {library}, which takes `compilecheck.adapt`, and the change is to need only torch"
    NOT_SWITCHABLE = "no `torch.library.custom_op` in this project registers it in a way that could be switched"
    NAME_TAKEN = "the name `{name}` means something else in its file"
    FILE_TOO_LARGE = "its file is larger than the limit of {limit}B"
    UNREADABLE_FILE = "libcst cannot read its file ({error})"
    FILE_WOULD_CHANGE = "its file would not be written back byte for byte"
    RESULT_USED_BESIDE = "what it computes is used beside it"
    ARGUMENT_TYPE = "it needs `{name}`, which is {kind}"
    RESULT_TYPE = "it would have to return {kind}"
    CANNOT_MOVE = "`{code}` would mean something else in another function"
    RETURNS_EARLY = "it returns early"
    NO_SHAPE_RULE = "the shapes, strides or dtypes of its results follow no rule that could be confirmed"
    HAS_GRADIENTS = "gradients flow through it, and an op would need a backward written by hand"
    HIDDEN_WRITE = "it writes to `{tensor}`, which is not one of its arguments"
    HIDDEN_READ = (
        "it reads `{tensor}` without being given it, and `{writer}` may write that. Compiled code would not keep "
        "the two in order, so pass it to the kernel as a tensor"
    )
    SIZE_FROM_OBJECT = "the size of its result may depend on an object, and a fake cannot be learned from that"
    RANDOM = "it draws random numbers, and the compiler may merge two calls of an op"
    WRITES_NOTHING = "the kernel wrote nothing in any test call"
    LAYOUT_MAY_BE_REQUIRED = "the example passes this layout too, so it may be the one that the kernel is written for"
    STILL_NEEDED = "the code that it hides from Dynamo could not be fixed"
    VARIADIC = "`*{name}` may hold the arguments of any kernel"
    NO_TENSOR = "it takes no tensor"
    INSIDE_LIBRARY = "it happens inside {library}, as part of a call that cannot be skipped"
    AFFECTS_RESULT = "the result depends on it, so it cannot be skipped"
    SEVERAL_RETURNS = "it returns the tensor that it writes from more than one place"
    CLEARABLE_CACHE = "its cache can be cleared, and plain torch cannot follow that"
    RUNS_FOR_EFFECT = "it runs for its effect, which has to happen at each call"
    NEW_RESULT_EACH_CALL = "it gives another result at each call"
    CHANGING_STATE = "its result depends on {state}. If that is fixed for the process, cache the function"
    FAKE_NOT_EDITABLE = "the fake of `{op}` is not in a file that may be edited"

    @property
    def id(self) -> str:
        return self.name.lower().replace("_", "-")


class Declined(Exception):
    """An edit cannot be made, or does not hold. A field named `op` says which op is at fault."""

    def __init__(self, reason: Reason, **fields: object) -> None:
        self.reason, self.fields = reason, fields

    def __str__(self) -> str:
        return self.reason.value.format(**self.fields)


def left_as_it_is(finding: Finding, declined: Declined | None) -> Finding:
    if declined is None:
        return dataclasses.replace(finding, fixable=False)
    note = f"`fix` leaves this: {str(declined).rstrip('.')}."
    return dataclasses.replace(finding, fixable=False, declined=declined.reason.id, notes=(*finding.notes, note))
