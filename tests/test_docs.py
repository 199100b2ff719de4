"""The manual's examples run, its links lead somewhere, and its reference is whole."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import spanbrake
from spanbrake.console.main import COMMANDS
from spanbrake.testing import ScriptedServer
from spanbrake_exporter import attributes
from support.tools import clean_env

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)
        for number, source in enumerate(blocks, 1):
            # A newcomer's first examples are in the quick run. Each takes a process.
            is_first = page.stem in ("README", "getting-started")
            marks = () if is_first else pytest.mark.slow
            yield pytest.param(source, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("source", list(examples()))
def test_an_example_runs(source, tmp_path):
    (tmp_path / "example.py").write_text(source, encoding="utf-8")
    with ScriptedServer(lambda _: "Hello") as api:
        done = subprocess.run(
            [sys.executable, "example.py"],
            cwd=tmp_path,
            env=clean_env(ANTHROPIC_BASE_URL=api.url, ANTHROPIC_API_KEY="dummy"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text_of(PAGES[0])] == []


def test_the_reference_has_every_option_command_and_attribute():
    reference = text_of(ROOT / "docs/reference.md") + text_of(ROOT / "docs/cost.md")
    functions = (spanbrake.instrument, spanbrake.agent, spanbrake.tool)
    names = {name for function in functions for name in inspect.signature(function).parameters}
    names = (names | COMMANDS.keys()) - {"function"}
    ours = [value for name, value in vars(attributes).items() if name.isupper()]
    ours = [value for value in ours if isinstance(value, str) and value.startswith("spanbrake.")]
    assert [name for name in names if f"`{name}`" not in reference] == []
    endings = [name.removeprefix("spanbrake.") for name in ours]
    assert [ending for ending in endings if ending not in reference] == []


def test_every_public_name_can_be_imported():
    assert [getattr(spanbrake, name).__name__ for name in spanbrake.__all__] == spanbrake.__all__
