"""Triton's kernels and torch's operations against the CPU, which other tests hold to its references."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batchwell import BatchwellWarning
from batchwell import augment as A
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.gpu import execution, torch_kernels, translation
from batchwell.augment.gpu.form import Form
from batchwell.augment.plan import PAD_MODES, Plan
from batchwell.augment.policies import POLICIES
from batchwell.augment.timm_augment import TimmOperation
from testdata.images import MEAN, STD, photo
from tests.augment.drawing import difference, planned
from tests.stand_in_gpu import shorten_interpreted_calls
from tests.support import run_python

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NAMES = list(POLICIES["torchvision"].operations)


@pytest.fixture(params=["triton", "torch"], scope="module")
def kernels(request):
    if request.param == "torch":
        return torch_kernels.run
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        shorten_interpreted_calls()
    return execution.tried_triton(DEVICE)


def run_plans(plans, kernels):
    """Each plan makes a tensor of its own, in one program. Bytes around the arena must not change."""
    program = translation.translate(list(map(Form.of, plans)), [[plan] for plan in plans], np.empty)
    tensors = [form.empty(DEVICE) for form in program.forms]
    memory = torch.full((program.arena_bytes + 8192,), 77, dtype=torch.uint8, device=DEVICE)
    for round_ in program.rounds:
        execution.run_round(program, round_, memory[4096:-4096], tensors, kernels)
    assert (memory[:4096] == 77).all() and (memory[-4096:] == 77).all()
    return [tensor.cpu() for tensor in tensors]


def errors(plans, kernels):
    return [
        difference(ours, result_of(plan)) for ours, plan in zip(run_plans(plans, kernels), plans, strict=True)
    ]


@pytest.mark.parametrize("variant", POLICIES)
@pytest.mark.parametrize("name", NAMES)
def test_each_operation_of_rand_augment_is_within_a_level(name, variant, kernels):
    small = photo(19, 27)
    cases = [(0, small), (9, small), (20, small[..., 0].copy()), (30, small), (20, small[:1, :1].copy())]
    cases += [(20, small[:2].copy()), (30, np.full_like(small, 9))]
    if name in ("contrast", "equalize"):
        cases.append((20, photo(47, 53)))  # counted in two blocks
    plans = [
        planned([A.RandAugment(1, magnitude, variant=variant, excluded=set(NAMES) - {name})], image, seed)
        for seed, (magnitude, image) in enumerate(cases)
    ]
    found = np.concatenate([error.ravel() for error in errors(plans, kernels)])
    assert found.max() <= 1 and found.mean() < 0.05


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_resizing_is_within_a_level_of_the_cpus_and_close_to_pillows(interpolation, kernels):
    image = photo(21, 29)
    sizes = [(9, 11), (21, 5), (25, 40), (8, 33)]
    plans = [planned([A.Resize(size, interpolation)], image) for size in sizes]
    for ours, plan, (height, width) in zip(run_plans(plans, kernels), plans, sizes, strict=True):
        error = difference(ours, result_of(plan))
        assert error.max() <= 1 and error.mean() < 0.01
        if interpolation != "nearest":
            theirs = Image.fromarray(image).resize((width, height), Image.Resampling[interpolation.upper()])
            assert difference(ours, theirs).mean() < 0.3


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_normalize_gives_the_type_and_layout_asked_for(dtype, channels_last, kernels):
    normalize = A.Normalize(MEAN, STD, dtype=dtype, channels_last=channels_last)
    images = [photo(9, 14), photo(9, 14)[..., 0].copy()]
    for ours, image in zip(
        run_plans([planned([normalize], each) for each in images], kernels), images, strict=True
    ):
        expected = (image.reshape(9, 14, -1) / 255 - MEAN) / STD
        assert ours.dtype == dtype and ours.stride() == ((1, 42, 3) if channels_last else (126, 14, 1))
        assert difference(ours.float().permute(1, 2, 0), expected).max() <= 4 * torch.finfo(dtype).eps


RECIPE_STEPS = {
    "jitter": A.ColorJitter(0.9, 0.9, 0.9),
    "hue": A.ColorJitter(hue=0.5),
    "grey": A.RandomGrayscale(1),
    "blur": A.GaussianBlur((9, 5), (0.3, 3)),
    "pillow's blur": TimmOperation("GaussianBlur", 1, 9),
    "solarize_add": TimmOperation("SolarizeAdd", 1),
    "bilinear warp": A.RandomAffine(180, (0.2, 0.2), (0.5, 2), 20, "bilinear", fill=99),
    "bicubic warp": A.RandomAffine(180, (0.2, 0.2), (0.5, 2), 20, "bicubic", fill=99),
    "plain bilinear": A.Resize((9, 33), antialias=False),
    "plain bicubic": A.Resize((25, 8), "bicubic", antialias=False),
    **{mode: A.RandomCrop(21, 11, padding_mode=mode) for mode in PAD_MODES},
}


@pytest.mark.parametrize("name", RECIPE_STEPS)
def test_each_step_of_the_recipes_is_within_a_level(name, kernels):
    small = photo(17, 23)
    images = [small, 255 - small, small[..., 0].copy(), small[:1, :2].copy()]
    steps = [A.RandomVerticalFlip(), RECIPE_STEPS[name]]
    found = errors([planned(steps, image, seed) for seed, image in enumerate(images)], kernels)
    found = np.concatenate([error.ravel() for error in found])
    assert found.max() <= 1 and found.mean() < (0.25 if name == "blur" else 0.02)  # a blur rounds twice


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("pixel", {}),
        ("rand", {"channels_last": True}),
        ("pixel", {"dtype": torch.float16, "channels_last": True}),
    ],
)
def test_erasing_writes_the_cpus_values_and_noise(mode, options, kernels, monkeypatch):
    monkeypatch.setattr(translation, "ROUND_BYTES", 2000)
    erasing = A.RandomErasing(0.8, (0.5, 0.9), mode=mode, count=(1, 3))
    steps = [A.Normalize(MEAN, STD, **options), erasing]
    plans = [planned(steps, photo(19, 23)[..., : 3 - 2 * (seed % 2)].copy(), seed) for seed in range(5)]
    form = Form.of(plans[0])._replace(batch_shape=(5,))
    [batch] = execution.run_without_engines(translation.translate([form], [plans], np.empty), DEVICE, kernels)
    assert len({len(plan.output.erasures) for plan in plans}) > 1
    assert difference(batch.cpu(), torch.stack([result_of(plan) for plan in plans])).max() < 1e-6


SIDES = st.integers(1, 12)
EXACT_STEPS = st.one_of(
    st.builds(A.CenterCrop, st.tuples(SIDES, SIDES)),
    st.builds(A.Resize, st.tuples(SIDES, SIDES), st.just("nearest")),
    st.builds(A.RandomResizedCrop, st.tuples(SIDES, SIDES), interpolation=st.just("nearest")),
    st.builds(A.RandomHorizontalFlip),
    st.builds(A.RandomVerticalFlip),
    st.builds(A.RandomCrop, SIDES, st.integers(0, 7), st.just(True), st.just(9), st.sampled_from(PAD_MODES)),
    st.builds(A.RandomErasing, st.just(1), value=st.just(200)),
)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.lists(EXACT_STEPS, max_size=5), SIDES, SIDES, st.integers(1, 4)), min_size=1, max_size=3
    )
)
def test_steps_in_any_order_on_pictures_of_any_size_move_the_same_pixels(kernels, cases):
    generator = np.random.default_rng(0)
    plans = [
        planned(steps, generator.integers(0, 256, shape, np.uint8), seed)
        for seed, (steps, *shape) in enumerate(cases)
    ]
    assert not any(error.any() for error in errors(plans, kernels))


def test_a_batch_beyond_the_arenas_limit_runs_in_rounds(kernels, monkeypatch):
    monkeypatch.setattr(translation, "ROUND_BYTES", 6000)
    plans = [planned([A.Resize((8, 8), "nearest")], photo(20, 30, seed)) for seed in range(9)]
    program = translation.translate(list(map(Form.of, plans)), [[plan] for plan in plans], np.empty)
    assert len(program.rounds) > 2 and program.arena_bytes < 6000 + 3100  # the limit, and one picture
    assert not any(error.any() for error in errors(plans, kernels))


@pytest.mark.parametrize("shape", [(30_000, 30_000, 3), (30_000, 30_000, 1)], ids=["source", "output"])
def test_a_picture_too_large_for_32_bit_places_is_refused(shape):
    triton_kernels = pytest.importorskip("batchwell.augment.gpu.triton_kernels")
    plan = A.Normalize(MEAN, STD)._extend(Plan(np.broadcast_to(np.uint8(0), shape), shape))
    images = torch.empty((1, *shape), dtype=torch.uint8, device="meta")
    program = translation.translate_tensor(Form.of(plan), [plan], images, channels_first=False)
    with pytest.raises(ValueError, match="2 GiB"):
        triton_kernels.run(program.rounds[0], torch.empty(0), program.forms, [])


def test_without_triton_torchs_operations_run_with_a_warning(monkeypatch):
    def no_compiler(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(execution, "tried_triton", no_compiler)
    with pytest.warns(BatchwellWarning, match="Failed to find C compiler"):
        assert execution.kernels_for.__wrapped__(torch.device("cuda")) is torch_kernels.run


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from batchwell.augment.gpu import triton_kernels as module

def compile(kernel, types, source_type="*u8", **constants):
    types = [source_type, "*fp64", *types, *["constexpr"] * len(constants)]
    signature = dict(zip(kernel.arg_names, types, strict=True))
    # As at a real launch, where the compiler is told that torch's memory is aligned.
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind[0] == "*"}
    for capability in (80, 90):
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32)
        code = triton.compile(source, target, module.OPTIONS).asm
        assert code["cubin"] and f".target sm_{capability}" in code["ptx"]
        for inexact in ("div.full", ".approx", "fma."):  # the interpreter would not show them
            assert inexact not in code["ptx"], (kernel.__name__, inexact)
        print(kernel.__name__, capability)

compile(module.operations, ["i32", "i32"], BLOCK=module.BLOCK)
compile(module.lookups, ["i32"], BLOCK=module.COUNTING_BLOCK)
for kind, channels, interleaved in ("fp32", 3, False), ("fp16", 1, False), ("bf16", 3, True), ("u8", 4, True):
    types = ["i32", "i32", "*" + kind]
    compile(module.outputs, types, CHANNELS=channels, INTERLEAVED=interleaved, BLOCK=module.BLOCK)
    if channels == 3:
        compile(module.erasures, types, "*fp32", CHANNELS=3, INTERLEAVED=interleaved, BLOCK=module.BLOCK)
"""


def test_the_kernels_compile_for_ampere_and_hopper_with_exact_arithmetic(tmp_path):
    pytest.importorskip("triton", minversion="3.3")
    printed = run_python("-c", COMPILE, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path).stdout
    assert printed.count(" 80\n") == printed.count(" 90\n") == 8
