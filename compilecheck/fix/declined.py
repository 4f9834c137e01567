"""Why a change is not made."""


class Declined(Exception):
    """The message continues a sentence that names the change: "it cannot be an op, because ..."."""
