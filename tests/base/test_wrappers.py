from torch.utils.data import ConcatDataset, Subset

from batchwell import Indexed
from batchwell.base.wrappers import sample_name


class Named(list):
    """Each sample is its own name."""

    def sample_name(self, index):
        return self[index]


def test_a_name_is_that_of_the_sample_which_the_wrappers_give():
    dataset = Subset(Indexed(ConcatDataset([Named("ab"), Subset(Named("cde"), [2, 0])])), [3, 0, -2, 1])
    assert (
        [sample_name(dataset, index) for index in range(4)] == [name for name, _ in dataset] == list("caeb")
    )


def test_a_wrapper_that_reads_in_its_own_way_gives_no_name():
    class Reversed(Subset):
        def __getitem__(self, index):
            return self.dataset[self.indices[-1 - index]]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert sample_name(Reversed(Named("ab"), [0, 1]), 0) is None
