"""DiffusionGemma's images against `transformers`, as recipes/gemma/record_images.py recorded."""

import threading

import numpy as np
import pytest
from PIL import Image

from denoised.runtime.projector import Gemma4Projector
from tests.support.images import (
    RECORDED,
    encoded,
    median_error,
    recorded_prompt,
    replay_images,
    seeing,
    write_files,
)

TOLERANCE = 0.01
each_rule = pytest.mark.parametrize("rule", ["all", "sliding"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("images"))


@each_rule
@pytest.mark.parametrize("options", [{}, {"cpu_kernels": "ggml"}, {"flash_attn": "off"}], ids=str)
def test_rows_and_logits_equal_those_of_transformers(files, rule, options):
    rows, logits = replay_images(files, rule, **options)
    assert np.abs(rows - RECORDED.rows).max() < 0.02 * RECORDED.rows.std()
    assert median_error(logits, getattr(RECORDED, rule)) < TOLERANCE


@each_rule
def test_they_do_on_two_gpus(two_gpus, files, rule):
    _, logits = replay_images(files, rule, n_gpu_layers="all")
    assert median_error(logits, getattr(RECORDED, rule)) < TOLERANCE


def test_rows_that_are_scaled_as_tokens_are_fail(files):
    _, logits = replay_images(files, "all", lambda rows: rows * 32**0.5)
    assert median_error(logits, RECORDED.all) > 3 * TOLERANCE


def test_each_wrong_rule_of_attention_fails(files, monkeypatch):
    assert median_error(replay_images(files, "sliding")[1], RECORDED.all) > 3 * TOLERANCE
    monkeypatch.setattr(Gemma4Projector, "is_two_way", False)
    _, causal = replay_images(files, "all")
    for expected in RECORDED.all, RECORDED.sliding:
        assert median_error(causal, expected) > 3 * TOLERANCE


def test_another_way_to_resize_fails(files, monkeypatch):
    resize = Image.Image.resize
    bilinear = Image.Resampling.BILINEAR
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, _: resize(image, size, bilinear))
    rows, _ = replay_images(files, "all")
    assert np.abs(rows - RECORDED.rows).max() > 0.06 * RECORDED.rows.std()


def test_pauses_change_no_row_and_an_abandoned_encoding_leaves_nothing(files):
    with seeing(files) as (model, backend, _):
        first, second = recorded_prompt(model).spans
        begin = backend.image_encoder.begin
        whole = begin(first.picture, 0, first.length).advance(1000)
        before = set(threading.enumerate())
        abandoned = begin(second.picture, 0, second.length)
        (thread,) = set(threading.enumerate()) - before
        assert abandoned.advance(0) is None
        abandoned.abandon()
        thread.join()
        assert np.array_equal(encoded(backend, first), whole)
