"""The Python examples of each page run, in order, as one script."""

import re

from tests.support import ASK_FOR_FORK, ROOT, run_python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Each script gets a process of its own, and all share the seconds that importing torch takes.
RUN_EACH = """
import os, runpy, sys, torch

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
