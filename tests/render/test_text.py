import json

from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.model.codec import decode
from compilecheck.model.report import (
    BackendResult,
    Boundary,
    Change,
    Finding,
    Location,
    Outcome,
    Problem,
    Report,
    Result,
    Severity,
    Status,
)
from compilecheck.render import json_, text

ENVIRONMENT = {"python": "3.11.7", "torch": "2.13.0"}


def report_of(**fields):
    return Report("trace", ENVIRONMENT, (Result(**{"target": "k.py:fn", **fields}),))


def test_the_layout():
    place = Location("k.py", 9, "launch", '    y = "幅" + lib.run(x)', 15, 25)
    shared = {
        "severity": Severity.ERROR,
        "remedy": "Wrap it.",
        "boundary": Boundary("k.py", 7, "launch", Change.WRAP),
    }
    path = (Location("k.py", 20, "fn"), place)
    report = report_of(
        outcome=Outcome.FINDINGS,
        backends={
            "eager": BackendResult(Status.FAIL, "why"),
            "inductor": BackendResult(Status.SKIPPED, "so"),
        },
        findings=(
            Finding("side-effect", Severity.WARNING, "prints", "Guard it.", torch_error="raw"),
            Finding("ctypes", message="calls C", location=place, call_path=path, count=12, **shared),
            Finding("lock", message="takes a lock", location=place, notes=("Mind this.",), **shared),
        ),
    )
    assert text.render(report) == """\
k.py:fn
  eager      fail     why
  inductor   skipped  so

== Wrap `launch` in a custom op (k.py:7)

error[ctypes]: calls C
  --> k.py:9:15
   |
 9 | y = "幅" + lib.run(x)
   |            ^^^^^^^^^^ runs 12 times
   = path: fn (k.py:20) -> launch (line 9)
error[lock]: takes a lock
   = note: Mind this.
   = help: Wrap it.

== Elsewhere

warning[side-effect]: prints
   = help: Guard it.

1 failed: 2 errors, 1 warning (torch 2.13.0, Python 3.11.7)
For more about a rule, run `compilecheck explain side-effect`.
"""  # fmt: skip
    assert "raw" in text.render(report, verbose=True)


def with_text_everywhere(words):
    place = Location(words, 1, words, words, 1, 3)
    finding = Finding(
        "lock",
        Severity.ERROR,
        words,
        words,
        place,
        words,
        Boundary(words, 1, words, Change.HOIST),
        (place, place),
        notes=(words,),
        torch_error=words,
    )
    return report_of(
        target=words,
        outcome=Outcome.CRASH,
        findings=(finding,),
        problem=Problem(words, words, place, (), words, words),
        notes=(words,),
    )


def test_markup_and_control_codes_stay_text():
    report = with_text_everywhere("[/bold] :smile: \x1b[2J\r\udcff\u202e")
    for colour in (False, True):
        rendered = text.render(report, verbose=True, colour=colour)
        assert "[/bold] :smile: \\x1b[2J\\r\\udcff\\u202e" in rendered
        assert "\x1b[2J" not in rendered


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text(st.characters(max_codepoint=0x2100), max_size=30))
def test_any_text_is_printable_and_survives_json(words):
    report = with_text_everywhere(words)
    rendered = text.render(report, verbose=True)
    assert not any(ord(character) < 32 or 127 <= ord(character) < 160 for character in rendered.replace("\n", ""))
    fields = json.loads(json_.render(report))
    assert fields.pop("schema_version") == 1
    assert decode(Report, fields) == report
