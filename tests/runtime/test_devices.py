"""Placement on two RPC devices. It proves where tensors lie and what is copied, not GPU kernels."""

import numpy as np
import pytest

from denoised.decoding.task import Traits
from denoised.host.footprint import HOST
from denoised.models.description import describe
from denoised.models.loading import plan_backend
from denoised.runtime.devices import Device
from denoised.runtime.ggml import describe_node, ggml
from denoised.settings import Settings
from harness.backends import full_pass, loaded, some_tokens
from harness.ggufs.tiny import MASK, rewrite, write_masked
from harness.tasks import decode, decoder_for, generate_task
from tests.support.recorded import RANDOM_CANVAS, replay

FAMILIES = ["llada", "llada-moe", "dream", "rnd1", "diffusion-gemma"]
PLACEMENTS = {
    "partial": {"n_gpu_layers": 2, "split_mode": "none", "main_gpu": 1},
    "split": {"n_gpu_layers": "all"},
    "uneven and partial": {"n_gpu_layers": 3, "tensor_split": "2,1"},
    "experts on the host": {"n_gpu_layers": "all", "n_cpu_moe": 2},
}


def write_family(path, family, vocabulary=320):
    if family != "diffusion-gemma":
        return write_masked(path, family, vocabulary=vocabulary)
    table = np.random.default_rng(0).standard_normal((vocabulary, 32), np.float32)
    keys = {"tokenizer.ggml.tokens": [str(token) for token in range(vocabulary)]}
    return rewrite(RANDOM_CANVAS, path, {"token_embd.weight": table}, keys)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_placement_gives_the_logits_of_the_cpu(two_gpus, tmp_path, family, placement):
    def logits(**placed):
        options = {"threads": 1, "cpu_kernels": "ggml", **placed}
        if family == "diffusion-gemma":
            return replay(100, **options)
        return full_pass(write_family(tmp_path / "m.gguf", family), some_tokens(40), **options)

    # With everything on GPUs a step is padded, and ggml rounds a wider one differently.
    is_padded = placement == "split" or (family in ("llada", "dream") and "experts" in placement)
    errors = np.abs(logits(**PLACEMENTS[placement]) - logits())
    assert errors.max() < (0.05 if is_padded else 1e-4)
    assert np.median(errors) < 1e-3


def test_the_llama_back_end_takes_the_same_placement(two_gpus, tmp_path):
    path, options = (
        write_masked(tmp_path / "m.gguf", "rnd1"),
        {"backend": "llama", "flash_attn": "on"},
    )
    placed = full_pass(path, some_tokens(40), **options, **PLACEMENTS["experts on the host"])
    assert np.abs(placed - full_pass(path, some_tokens(40), **options)).max() < 1e-4


def test_keys_and_values_live_with_their_layer_and_experts_can_stay_behind(two_gpus):
    def footprint(**options):
        with loaded(RANDOM_CANVAS, n_gpu_layers=4, tensor_split="1,3", **options) as (backend, _):
            first, second = two_gpus.names
            assert [each.name for each in backend.placement.layers] == [HOST, first, *[second] * 3]
            return backend.footprint(1024)

    usual, moved = footprint(), footprint(cpu_moe=True)
    # Layers 1 and 3 are global, and so the only ones that grow.
    assert usual.context.at(1024) - usual.context.at(512) == dict.fromkeys(
        two_gpus.names, 512 * 128
    )
    experts = 4 * 3 * 32 * 16 * 4
    assert usual.weights - moved.weights == dict(
        zip(two_gpus.names, (experts, 2 * experts), strict=True)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bytes_that_cross_in_a_step_do_not_grow_with_the_vocabulary(two_gpus, tmp_path, family):
    def crossing(vocabulary):
        path = write_family(tmp_path / f"{vocabulary}.gguf", family, vocabulary)
        options = Settings(diffusion_steps=1, canvas_steps=2, canvas_stability=9)
        sampler = describe(path).method(options, on_gpu=True).parameters
        task = generate_task(
            prompt=some_tokens(9),
            max_tokens=12,
            seed=0,
            parameters=sampler,
            traits=Traits(
                vocabulary_size=vocabulary, end_tokens=frozenset(), mask_token=MASK, step_rows=32
            ),
        )
        with loaded(path, n_gpu_layers="all", device=two_gpus.names[1]) as (backend, context):
            backend.placement.readings()  # waits until the weights have arrived
            before = dict(two_gpus.relay.counts)
            decode(decoder_for(task), lambda rows: backend.run([(context, rows)])[0])
            return {way: count - before[way] for way, count in two_gpus.relay.counts.items()}

    small, large = crossing(400), crossing(8000)
    assert 0 < large["to host"] < small["to host"] + 1000
    assert 0 < large["to device"] < small["to device"] + 1000


def test_operations_that_no_gpu_has_are_named_and_auto_does_without_flash_attention(
    two_gpus, tiny_file, monkeypatch
):
    def declined(**options):
        with loaded(tiny_file, n_gpu_layers="all", **options) as (backend, _):
            return backend.declined_operations()

    assert declined() == []
    lacking = ("CUMSUM", "FLASH_ATTN_EXT")
    monkeypatch.setattr(
        Device, "supports", lambda _, node: not describe_node(node).startswith(lacking)
    )
    assert declined(flash_attn="on") == ["CUMSUM (f32)", "FLASH_ATTN_EXT (f32)"]
    assert declined() == ["CUMSUM (f32)"]


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({"device": "RPC1"}, ["RPC1"]),
        ({"split_mode": "none"}, ["RPC0"]),
        ({"tensor_split": "0,1"}, ["RPC1"]),
        ({"n_gpu_layers": 0}, []),
    ],
)
def test_only_the_gpus_in_use_are_asked_for_their_memory(
    two_gpus, tiny_file, monkeypatch, options, used
):
    asked, plain = set(), ggml.backend_dev_get_props

    def spy(handle, found):
        asked.add(ggml.backend_dev_name(handle).decode())
        plain(handle, found)

    monkeypatch.setattr(ggml, "backend_dev_get_props", spy)
    backend = plan_backend(tiny_file, Settings(**options))
    backend.placement.readings()
    backend.free()
    assert sorted(asked) == used


# Each was read against supports_op of CUDA, Metal and Vulkan, in the pinned llama-cpp-python.
REVIEWED = {
    "f32": "ADD CLAMP CONT CPY CUMSUM DIV EXP FLASH_ATTN_EXT GEGLU GET_ROWS LOG MUL MUL_MAT "
    "MUL_MAT_ID RELU RMS_NORM ROPE SCALE SET_ROWS SOFT_MAX STEP SUB SUM_ROWS SWIGLU TANH",
    "f16": "CONT REPEAT SET_ROWS",
    "i32": "ARGMAX ARGSORT CPY TOP_K",
}


def test_our_graphs_use_only_operations_that_were_reviewed_for_gpus(
    two_gpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(Device, "supports", lambda *_: False)
    used = set()
    for family in FAMILIES:
        for flash in ("on", "off"):
            backend = plan_backend(
                write_family(tmp_path / "m.gguf", family), Settings(flash_attn=flash)
            )
            used.update(backend.declined_operations())
            backend.free()
    views = ("PERMUTE", "RESHAPE", "TRANSPOSE", "VIEW")
    reviewed = {f"{name} ({kind})" for kind, names in REVIEWED.items() for name in names.split()}
    assert {each for each in used if not each.startswith(views)} == reviewed
