import re
import shlex
import shutil
import sys

import pytest

from . import warm
from .support import ROOT, run, run_here


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_every_link_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("reports/*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`]*\]\([^`\n]*`(?!\])", "", page.read_text(encoding="utf-8"))
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []


PAGES = ["README.md", "docs/concepts.md", "docs/reference/python.md"]
PAGES += sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/guides/*.md"))


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_do_what_the_page_shows(page, tmp_path, monkeypatch):
    """A block whose first line names a file is that file. `python` blocks run, and `console` blocks are compared."""
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"(?ms)^```(python|console|text)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))
    assert blocks
    for kind, text in blocks:
        monkeypatch.chdir(folder)
        named = re.match(r"# (\S+)\n", text)
        path = folder / (named[1] if named else "block.py")
        path.write_text(text[named.end() :] if named else text, encoding="utf-8")
        if kind == "python":
            monkeypatch.chdir(path.parent)
            done = warm.python(path.name)
            assert done.returncode == 0, done.stderr
        for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", text)[1:] if kind == "console" else ()):
            program, *arguments = shlex.split(command)
            if program == "cd":
                monkeypatch.chdir(*arguments)
                continue
            if program == "python":
                done = warm.python(*arguments)
            else:
                arguments = [sys.executable if word == "python" else word for word in arguments]
                done = (run if arguments[0] == "survey" else run_here)(*arguments)
            for line in shown:
                assert comparable(line.removesuffix("...")) in comparable(done.stdout), done.stdout + done.stderr


def comparable(text):
    return re.sub(r"[\d.]+ s\b", "", " ".join(text.split()))
