import collections

import numpy as np
import pytest

from batchwell import augment as A
from testdata.images import photo
from tests.augment.drawing import run, seeded

IMAGE = photo(12, 12)


def widths(step, count=1000):
    with seeded(0):
        return collections.Counter(step(IMAGE).shape[1] for _ in range(count))


def test_random_apply_runs_all_steps_or_none():
    counts = widths(A.RandomApply([A.CenterCrop(8), lambda image: image[:, :5]], p=0.3))
    assert set(counts) == {5, 12} and 250 < counts[5] < 350
    assert widths(A.RandomApply([A.CenterCrop(8)], 0), 50) == {12: 50}
    assert widths(A.RandomApply([A.CenterCrop(8)], 1), 50) == {8: 50}


def test_random_choice_follows_its_weights():
    crops = [A.CenterCrop(side) for side in (1, 2, 3, 4)]
    counts = widths(A.RandomChoice(crops, p=[1, 0, 3, 0]))
    assert set(counts) == {1, 3} and 200 < counts[1] < 300
    assert all(200 < count < 300 for count in widths(A.RandomChoice(crops)).values())


def test_a_schedule_may_change_chances_and_steps():
    sometimes, choice = A.RandomApply([A.CenterCrop(8)], 0), A.RandomChoice([A.CenterCrop(1)] * 2)
    sometimes.p, choice.p, choice.transforms[1] = 1, [0, 1], A.CenterCrop(5)
    assert widths(sometimes, 20) == {8: 20} and widths(choice, 20) == {5: 20}


def test_a_picture_that_is_passed_over_is_still_a_copy():
    result = run(A.RandomApply([A.RandomVerticalFlip()], 0), IMAGE)
    assert np.array_equal(result, IMAGE) and not np.shares_memory(result, IMAGE)


def test_a_foreign_step_in_any_branch_counts_as_user_code():
    assert A.Compose([A.RandomChoice([A.CenterCrop(2), np.flipud])]).runs_user_code
    assert not A.Compose([A.RandomApply([A.ColorJitter(0.1)])]).runs_user_code


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.RandomApply(A.ColorJitter()), "brackets"),
        (lambda: A.RandomChoice([]), "empty"),
        (lambda: A.RandomChoice([A.ColorJitter()], p=[1, 2]), "1 weights"),
        (lambda: A.RandomApply([A.Views(A.ColorJitter(), 2)]), "same number of views"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
