"""The Python examples of each page run, in order, as one script. Each warning can be looked up."""

import ast
import re

import pytest

from tests.support import ASK_FOR_FORK, ROOT, run_python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Each script gets a process of its own, and all share the seconds that the largest imports take.
RUN_EACH = """
import os, runpy, sys, numba, scipy.linalg, torch._dynamo

for script in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(os.path.dirname(script))
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
        sys.exit()
    if os.wait()[1]:
        sys.exit(f"{script} failed")
"""


def test_the_examples_run(tmp_path):
    scripts = []
    for page in PAGES:
        if examples := EXAMPLE.findall(page.read_text()):
            scripts.append(tmp_path / page.stem / "page.py")
            scripts[-1].parent.mkdir()
            # The pages leave out the __main__ guard, which other start methods need.
            scripts[-1].write_text("\n".join([ASK_FOR_FORK, *examples]))
    assert len(scripts) > 15
    run_python("-c", RUN_EACH, *scripts)


def texts_within(node):
    """Python joins neighbouring literals, so a message that runs over several lines is one text here."""
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [each for each in constants if isinstance(each, str)]


def literal_warnings(module):
    for node in ast.walk(module):
        is_warning = isinstance(node, ast.Call) and ast.unparse(node.func) == "warn"
        if is_warning and isinstance(node.args[0], ast.Constant | ast.JoinedStr):
            yield "".join(texts_within(node.args[0]))


@pytest.fixture(scope="module")
def modules():
    return [ast.parse(path.read_text()) for path in ROOT.glob("src/batchwell/**/*.py")]


@pytest.fixture
def listed_messages():
    section = (ROOT / "docs/troubleshooting.md").read_text().split("## batchwell's messages")[1]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return re.findall(r"`(.*?)`", " ".join(first_cells))


def test_every_message_in_troubleshooting_is_one_that_batchwell_gives(modules, listed_messages):
    source = "\n".join(text for module in modules for text in texts_within(module))
    assert len(listed_messages) > 50
    assert [message for message in listed_messages if message not in source] == []


def test_every_warning_can_be_looked_up_in_troubleshooting(modules, listed_messages):
    warnings = [warning for module in modules for warning in literal_warnings(module)]
    assert len(warnings) > 40
    assert [each for each in warnings if not any(message in each for message in listed_messages)] == []
