"""`--format json`."""

import json

from ..model.codec import encode
from ..model.report import SCHEMA_VERSION, Report


def render(report: Report) -> str:
    # ASCII only: a message may hold control codes, or half of a surrogate pair.
    return json.dumps({"schema_version": SCHEMA_VERSION, **encode(report)}, indent=2) + "\n"
