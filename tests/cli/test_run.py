import json

import pytest

from batchwell import DataLoader
from batchwell.cli.main import main
from testdata.images import write_folder
from tests.support import ORDINARY_PATH, run_python, torchrun, write_script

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
    command = ["-m", "batchwell", "run", write_script(tmp_path, SCRIPT), "--spawn", "-h"]
    done = run_python(*command, check=False, PYTHONPATH=ORDINARY_PATH)
    assert (done.returncode, done.stdout) == (7, "batchwell 12 ['--spawn', '-h']\n" * 2)
    assert done.stderr.count("3 batches, 12 samples") == 2


def test_the_loaders_of_many_evaluations_are_shown_as_one(tmp_path):
    code = """
        from torch.utils.data import DataLoader

        list(DataLoader(range(40), 4))
        for evaluation in range(12):
            list(DataLoader(range(8), 4))
    """
    lines = run_python("-m", "batchwell", "run", write_script(tmp_path, code)).stderr.splitlines()
    assert [line for line in lines if line.startswith("batchwell") or line.endswith("workers")] == [
        "batchwell, loader of range, the worst of 12 alike:",
        "2 batches, 8 samples, 0 workers",
        "batchwell, loader of range:",
        "10 batches, 40 samples, 0 workers",
    ]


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


def test_the_flags_reach_every_loader_of_a_module_but_yield_to_its_own_choices(tmp_path):
    code = """
        import json, sys
        import torch
        from torch.utils.data import DataLoader, IterableDataset

        class Numbers:
            def __len__(self):
                return 20

            def __getitem__(self, index):
                return index + 0 // (index - 7)

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(range(3))

        DataLoader(range(5))
        epochs = [torch.cat(list(DataLoader(Numbers(), 4, shuffle=True))).tolist() for _ in range(2)]
        own = DataLoader(Numbers(), seed=1, on_error="raise")
        options = [own.seed, own.on_error, own.threads, own.transform_on]
        print(json.dumps([sys.argv[1:], epochs, options, len(list(DataLoader(Stream())))]))
    """
    write_script(tmp_path, code, "training.py")
    flags = ["--seed", "5", "--on-error", "skip", "--threads", "3", "--transform-on", "auto"]
    passed_on = ["--", "--seed", "9", "--t", "-m"]
    done = run_python(
        "-m", "batchwell", "run", *flags, "-m", "training", *passed_on, cwd=tmp_path, WORLD_SIZE="2"
    )
    arguments, (first, second), options, streamed = json.loads(done.stdout)
    seeded = [index for index in DataLoader(range(20), None, shuffle=True, seed=5) if index != 7]
    assert first == seeded
    assert second != first and sorted(second) == sorted(first)
    assert (arguments, options, streamed) == (passed_on, [1, "raise", 3, "auto"], 3)
    assert "--threads does not apply to Stream" in done.stderr
    assert "every rank shuffles this loader alike" in done.stderr


def test_a_wrong_flag_is_refused_before_the_script_starts(capsys):
    assert main(["run", "--threads", "0", "train.py"]) == 2
    assert "threads must be an int from 1" in capsys.readouterr().err


def test_fast_converts_in_an_unedited_script_and_says_so(tmp_path):
    pytest.importorskip("torchvision")
    code = """
        import sys
        from torch.utils.data import DataLoader, Subset
        from torchvision import datasets, transforms as T

        T.Resize.forward = None
        steps = T.Compose([T.Resize((8, 8)), T.ToTensor(), lambda x: x[:2]])
        loader = DataLoader(Subset(datasets.ImageFolder(sys.argv[1], steps), range(6)), 6, num_workers=1)
        print([tuple(images.shape) for images, _ in loader])
    """
    done = run_python(
        "-m", "batchwell", "run", "--fast", write_script(tmp_path, code), write_folder(tmp_path)
    )
    assert done.stdout == "[(6, 2, 8, 8)]\n"
    assert "batchwell --fast: ImageFolder: 2 of 3 steps converted" in done.stderr
