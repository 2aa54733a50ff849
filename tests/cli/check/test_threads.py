"""`batchwell check` tries threads on samples that wait."""

import time

import pytest

from batchwell.cli.check.subject import subject_of
from batchwell.cli.check.threads import threads


class Waiting:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


class Forgetful(Waiting):
    def __getitem__(self, index):
        self.index = index
        time.sleep(0.01)
        return self.index


@pytest.mark.parametrize(("kind", "words"), [(Waiting, "times as fast"), (Forgetful, "samples then differ")])
def test_it_tells_what_threads_gain_or_why_they_cannot_be_used(kind, words):
    (finding,) = threads(subject_of(kind(), "dataset", seconds=0.02, timeout=30))
    assert finding.severity == "advice"
    assert words in finding.message
