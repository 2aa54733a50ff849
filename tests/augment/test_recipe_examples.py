import math

import pytest

from testdata.images import write_folder


def losses_in(output):
    return [float(line.split()[-1]) for line in output.splitlines()]


def test_the_deit_example_trains(tmp_path, capsys):
    pytest.importorskip("timm")
    from examples import deit_training

    deit_training.main(write_folder(tmp_path), epochs=1, size=16)
    [loss] = losses_in(capsys.readouterr().out)
    assert loss == pytest.approx(math.log(3), abs=0.7)  # that of a guess among three classes


def test_the_dino_example_trains(tmp_path, capsys):
    pytest.importorskip("torchvision")
    from examples import dino_training

    dino_training.main(write_folder(tmp_path, per_class=1), epochs=1, large=32, small=16)
    [loss] = losses_in(capsys.readouterr().out)
    assert 0 < loss < math.inf
