import dataclasses
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.model.report import Bench, Boundary, Change, Edit, Fix, Inputs, NotChecked, Pace, Report, Timing
from compilecheck.render import html
from compilecheck.rules.catalog import RULES

from ..support import run_here
from .test_markdown import report_with

MARKUP = [
    "<script>",
    "</pre>",
    "</title>",
    "<img src=x>",
    '"',
    "'",
    "&lt;",
    "<!--",
    "{{ 1 }}",
    "\n",
    "\x1b",
    "\u202e",
    "\ud800",
    "a",
]
TIMED = Bench("CPU", False, 12, {"uncompiled": Timing(4, 3, 5), "inductor": Timing(1, 1, 2, 9, 1, Pace.FASTER, 4, 1)})


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def everywhere(text):
    """A report with the text in each field that a user's code or files can fill."""
    (result,) = report_with(text).results
    finding = dataclasses.replace(
        result.findings[0], boundary=Boundary(text, 1, "f", Change.WRAP), tests=(text,), repro=text, torch_error=text
    )
    gaps = (NotChecked(text, text),)
    result = dataclasses.replace(result, findings=(finding,), inputs=Inputs(text, (text,), 1, False), not_checked=gaps)
    one_line = text.replace("\n", "")
    made = Fix(
        f"+{one_line}\n", (text,), edits=(Edit(text, ("lock",), (text,), text),), proved=(text,), not_proved=gaps
    )
    others = (
        dataclasses.replace(result, fix=made),
        dataclasses.replace(result, bench=dataclasses.replace(TIMED, device=text)),
    )
    return Report("trace", {"torch": text}, (result, *others))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(MARKUP), max_size=5).map("".join))
def test_users_text_stays_text(text):
    page = Page(html.render(everywhere(f"a{text}a")))
    assert page.tags == Page(html.render(everywhere("a"))).tags
    assert not {"\x1b", "\u202e"} & set(page.text)
    assert text in page.text or not text.replace("\n", "").isprintable()


def test_nothing_is_fetched_and_every_link_leads_somewhere():
    for source in (html.render(everywhere("https://example.org")), html.render_rules(RULES.values())):
        page = Page(source)
        assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe"}
        assert "url(" not in source
        links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
        assert links
        assert links <= {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}


def test_bars_are_to_scale():
    styles = [one["style"] for _, one in Page(html.render(everywhere("a"))).tags if "style" in one]
    assert styles == ["width: 80.0%", "left: 60.0%; width: 40.0%", "width: 20.0%", "left: 20.0%; width: 20.0%"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (("trace", "m.py:fn", "--backend", "eager"), ['print("<b>")', "return inner(x)", "side-effect"]),
        (("run", "m.py"), ["compilecheck run"]),
        (("env", "--from", "listing.txt"), ["triton-skew", "pip install triton==3.3.1"]),
        (("explain", "ctypes"), [RULES["ctypes"].bad]),
    ],
    ids=["trace", "run", "env", "explain"],
)
def test_the_commands(write, tmp_path, arguments, shown):
    write("m.py", 'def inner(x):\n    print("<b>")\n    return x + 1\ndef fn(x):\n    return inner(x)\n')
    write("listing.txt", "torch==2.7.1\ntriton==3.5.0\n")
    run_here(arguments[0], "--format", "html", "-o", "report.html", *arguments[1:])
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert [text for text in shown if text not in page.text] == []
