import sys

import numpy as np
import pytest
from PIL import Image

from batchwell.cli.main import main
from batchwell.cli.preview import command as preview
from testdata.images import encoded

COLOURS = {"green": (20, 180, 60), "red": (200, 30, 90)}
HEADER = """
import numpy as np, torch, batchwell
from batchwell import augment as A
normalize = A.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.1))
folder = lambda transform: batchwell.images.Folder({root!r}, transform=transform)
"""


@pytest.fixture
def draw(tmp_path, monkeypatch):
    for name, colour in COLOURS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(encoded(np.full((112, 112, 3), colour, np.uint8), "PNG"))
    cells, draw_grid = [], preview.draw_grid
    monkeypatch.setattr(preview, "draw_grid", lambda drawn: (cells.extend(drawn), draw_grid(drawn))[1])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(expression, *options):
        (tmp_path / "previewed.py").write_text(
            HEADER.format(root=str(tmp_path)) + f"make = lambda: {expression}"
        )
        status = main(
            ["preview", f"{tmp_path}/previewed.py:make", "-o", str(tmp_path / "grid.png"), *options]
        )
        return status or (
            np.asarray(Image.open(tmp_path / "grid.png")),
            sorted(cell.caption for cell in cells),
        )

    return run


def areas(sheet):
    """How many pictures' worth of each colour there is."""
    return [(sheet == colour).all(2).sum() / 112**2 for colour in COLOURS.values()]


@pytest.mark.parametrize(
    ("expression", "views"),
    [
        ("folder(None)", 1),
        ("folder(lambda image: image)", 1),
        ("folder(normalize)", 1),
        ("torch.utils.data.DataLoader(folder(normalize), 2)", 1),
        ("torch.utils.data.DataLoader(folder(normalize), None)", 1),
        ("torch.utils.data.DataLoader(folder(normalize), 2, collate_fn=list)", 1),
        ("batchwell.DataLoader(folder(A.Views(A.Compose([normalize]), 3)), 2)", 3),
        ("batchwell.DataLoader(folder(None), 2, batch_transform=A.Batched(normalize))", 1),
    ],
)
def test_the_grid_shows_true_colours_and_class_names(draw, expression, views):
    sheet, captions = draw(expression)
    assert areas(sheet) == [views, views] and captions == ["green (0)", "red (1)"]
    assert (sheet.max(2) < 100).any()  # the ink of the captions


def test_torchvisions_normalization_is_undone(draw):
    pytest.importorskip("torchvision")
    steps = "(T := __import__('torchvision').transforms).Compose([T.ToTensor(), T.Normalize(0.5, 0.2)])"
    assert areas(draw(f"folder({steps})")[0]) == [1, 1]


def test_a_hidden_normalization_is_admitted_and_can_be_given(draw, capsys):
    hidden = "[{'id': 7, 'x': x, 'label': y} for x, y in folder(normalize)]"
    sheet, captions = draw(hidden)
    assert areas(sheet) == [0, 0] and captions == ["0, 7", "1, 7"] and "--mean" in capsys.readouterr().out
    assert areas(draw(hidden, "--mean", "0.4", "0.5", "0.6", "--std", "0.2", "0.3", "0.1")[0]) == [1, 1]


def test_small_grey_images_are_enlarged_and_counted(draw):
    sheet, captions = draw("[(np.full((28, 28), 0.2), 'x' * 999)] * 50", "-n", "5")
    assert (sheet == 51).all(2).sum() // 112**2 == len(captions) == 5


@pytest.mark.parametrize(
    ("expression", "options", "message"),
    [
        ("[(torch.zeros(7), 1)]", [], "gives no images"),
        ("[]", [], "no samples"),
        ("3", [], "dataset or a loader"),
        ("folder(None)", ["-o", "train.py"], "must end in"),
        ("folder(None)", ["-o", "no/such/folder/a.png"], "cannot be written"),
    ],
)
def test_what_cannot_be_drawn_says_why(draw, expression, options, message, capsys):
    assert draw(expression, *options) == 2 and message in capsys.readouterr().err
