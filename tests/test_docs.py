"""The Python examples of each page run, in order, as one script."""

import re

import pytest

from tests.support import ASK_FOR_FORK, ROOT, run_python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    # The pages leave out the __main__ guard, which other start methods need.
    (tmp_path / "page.py").write_text("\n".join([ASK_FOR_FORK, *EXAMPLE.findall(page.read_text())]))
    run_python("page.py", cwd=tmp_path)
