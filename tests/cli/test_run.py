import pytest

from tests.support import run_python, torchrun, write_script

SCRIPT = """
    import sys
    import torch
    from torch.utils.data import DataLoader

    def train(rank):
        loader = DataLoader(range(12), 4, num_workers=1)
        sys.stdout.write(f"{type(loader).__module__} {sum(map(len, loader))} {sys.argv[1:]}\\n")

    if __name__ == "__main__":
        train(0)
        if "--spawn" in sys.argv:
            torch.multiprocessing.spawn(train)
            sys.exit(7)
"""


def test_an_unedited_script_and_the_ranks_that_it_spawns_get_our_loader(tmp_path):
    done = run_python("-m", "batchwell", "run", write_script(tmp_path, SCRIPT), "--spawn", "-h", check=False)
    assert (done.returncode, done.stdout) == (7, "batchwell 12 ['--spawn', '-h']\n" * 2)
    assert done.stderr.count("3 batches, 12 samples") == 2


def test_it_works_under_torchrun(tmp_path):
    done = torchrun("-m", "batchwell", "run", write_script(tmp_path, SCRIPT))
    assert done.stdout == "batchwell 12 []\n" * 2
    assert "loader of range on rank 1" in done.stderr


def test_torchdatas_loader_works_on_and_is_said_to_be_left_as_it_is(tmp_path):
    pytest.importorskip("torchdata")
    code = """
        import copy
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader, resumed = (StatefulDataLoader(range(6), 2, num_workers=1) for _ in range(2))
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        resumed.seed = 1
        print(len(copy.copy(resumed)), [batch.tolist() for batch in resumed])
    """
    done = run_python("-m", "batchwell", "run", write_script(tmp_path, code))
    assert done.stdout == "3 [[2, 3], [4, 5]]\n"
    assert "leaves torchdata's StatefulDataLoader as it is" in done.stderr
