import re

from tests.support import run_python


def test_the_demo_learns_the_digits_and_survives_a_killed_worker():
    printed = run_python("-m", "batchwell", "demo", "--seconds=0.1").stdout
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) > 93
    assert "replaced: 1. Weights identical to the calm run: yes" in printed
    assert printed.count("times as fast") == 3
