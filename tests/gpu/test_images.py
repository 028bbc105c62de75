"""The projector and the attention of images on the GPU, against `transformers`."""

import pytest

from tests.support.images import RECORDED, median_error, replay_images, write_files


@pytest.mark.quick
@pytest.mark.parametrize("rule", ["all", "sliding"])
def test_images_equal_transformers(tmp_path, record_property, rule):
    rows, logits = replay_images(write_files(tmp_path), rule, n_gpu_layers=99)
    error = median_error(logits, getattr(RECORDED, rule))
    record_property("median row", f"{error:.4f}")
    assert median_error(rows, RECORDED.rows) < 0.02 and error < 0.02
