import math

import numpy as np
import pytest
import torch

from examples import segmentation_training
from testdata.images import encoded, write_folder


def losses_in(output):
    return [float(line.split()[-1]) for line in output.splitlines()]


def test_the_deit_example_runs(tmp_path, capsys):
    pytest.importorskip("timm")
    from examples import deit_training

    torch.manual_seed(0)
    deit_training.main(write_folder(tmp_path), epochs=1, size=16)
    [loss] = losses_in(capsys.readouterr().out)
    assert loss == pytest.approx(math.log(3), abs=0.7)  # that of a guess among three classes


def test_the_dino_example_runs(tmp_path, capsys):
    pytest.importorskip("torchvision")
    from examples import dino_training

    dino_training.main(write_folder(tmp_path, per_class=1), epochs=1, large=32, small=16)
    [loss] = losses_in(capsys.readouterr().out)
    assert 0 < loss < math.inf


def test_the_segmentation_example_learns_where_a_picture_is_bright(tmp_path, capsys):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number in range(16):
        mask = np.zeros((48, 64), np.uint8)
        mask[:, 20 + number :] = 1
        (tmp_path / f"images/{number}.jpg").write_bytes(encoded(mask * 200 + 20))
        (tmp_path / f"masks/{number}.png").write_bytes(encoded(mask, "PNG"))
    torch.manual_seed(0)
    segmentation_training.main(tmp_path / "images", tmp_path / "masks", 2, epochs=5, size=32)
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < 0.6 * losses[0]
