import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from batchwell.cli.main import main
from batchwell.cli.preview import command as preview
from batchwell.cli.preview.views import colour_of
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


SQUARE = "np.pad(np.ones((56, 56), np.uint8), 28)"
GREY = "np.full((112, 112, 3), 100, np.uint8)"
BOXES = "{'boxes': torch.tensor([[10.0, 20, 50, 80]]), 'labels': torch.tensor([1])}"
CLASS_1 = np.array(colour_of(1))


def extent(is_marked):
    """Of the marked pixels in a sheet's first picture, which lies at (10, 10): x0, y0, x1, y1."""
    rows, columns = np.nonzero(is_marked[10:122, 10:122])
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    "expression",
    [
        f"[({GREY}, {SQUARE})]",
        f"[{{'mask': {SQUARE}, 'image': {GREY}}}]",
        f"[{{'image': {GREY}, 'masks': torch.tensor({SQUARE})[None].bool()}}]",
        f"batchwell.DataLoader([({GREY}, torch.tensor({SQUARE}).long())] * 2, 2)",
        f"batchwell.DataLoader([A.Views(normalize, 2)(image={GREY}, mask={SQUARE})] * 2, 2)",
    ],
)
def test_a_mask_is_laid_over_its_picture(draw, expression):
    options = ["--mean", "0.4", "0.5", "0.6", "--std", "0.2", "0.3", "0.1"]
    sheet, _ = draw(expression, *options)
    assert extent((sheet == (CLASS_1 + 100) // 2).all(2)) == [28, 28, 84, 84]
    assert extent((sheet == 100).all(2)) == [0, 0, 112, 112]


@pytest.mark.parametrize(
    "expression",
    [
        f"[{{'image': {GREY}, **{BOXES}}}]",
        f"[{{'image': {GREY}, 'boxes': [[10, 20, 50, 80]], 'labels': [1]}}]",
        f"batchwell.DataLoader([({GREY}, {BOXES})] * 2, 2)",
        f"batchwell.DataLoader([({GREY}, {BOXES})] * 2, 2, collate_fn=lambda batch: tuple(zip(*batch)))",
        f"iter([(torch.tensor({GREY}).expand(3, -1, -1, -1), [{BOXES}] * 3)])",
    ],
)
def test_boxes_are_drawn_where_they_are(draw, expression):
    sheet, captions = draw(expression)
    assert extent((sheet == CLASS_1).all(2)) == [10, 20, 50, 80] and set(captions) == {""}


def test_only_visible_keypoints_are_drawn(draw):
    sheet, _ = draw(f"[{{'image': {GREY}, 'keypoints': np.array([[[30, 40, 2], [90, 90, 0]]])}}]")
    assert extent((sheet == (255, 255, 0)).all(2)) == [29, 39, 32, 42]


@pytest.mark.parametrize("wrapped", ["{}", "batchwell.DataLoader({}, 2)"])
def test_undecoded_pictures_are_decoded(draw, tmp_path, wrapped):
    files = f"[open(f'{tmp_path}/{{name}}/1.png', 'rb').read() for name in ('green', 'red')]"
    sheet, captions = draw(wrapped.format(f"[(file, b'text', 7) for file in {files}]"))
    assert areas(sheet) == [1, 1] and captions == ["7", "7"]


def test_the_frames_of_a_clip_are_drawn_side_by_side(draw):
    clip = "np.stack([image for image, _ in folder(None)])"
    assert areas(draw(f"[{clip}]")[0]) == [1, 1]
    assert areas(draw(f"batchwell.DataLoader([{clip}] * 2, 2)")[0]) == [2, 2]


@pytest.mark.parametrize("name", [".", "a.tar", "a.parquet", "a.npy"])
def test_data_is_drawn_from_its_path_alone(draw, tmp_path, name):
    path, files = tmp_path / name, [tmp_path / colour / "1.png" for colour in COLOURS]
    if name == "a.tar":
        with tarfile.open(path, "w") as shard:
            for number, file in enumerate(files):
                shard.add(file, f"{number}.png")
    elif name == "a.parquet":
        table = pytest.importorskip("pyarrow").table({"image": [file.read_bytes() for file in files]})
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    elif name == "a.npy":
        np.save(path, np.stack([Image.open(file) for file in files]))
    assert main(["preview", str(path), "-o", str(tmp_path / "grid.png")]) == 0
    assert areas(np.asarray(Image.open(tmp_path / "grid.png"))) == [1, 1]
