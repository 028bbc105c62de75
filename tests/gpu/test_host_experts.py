"""Experts that stay in host memory: which of them a step uploads, and who computes them."""

from dataclasses import replace

import numpy as np
import pytest
from structlog.testing import capture_logs

from denoised.models import loading
from denoised.runtime import expert_uploads, runner
from denoised.runtime.ggml import ggml, header
from denoised.settings import Settings
from denoised.steps.segment import Attention
from denoised.telemetry.logs import configure_logs
from harness.backends import bidirectional, loaded, logits_of, some_tokens
from harness.ggufs import gemma, published
from harness.ggufs.gemma_layout import Sizes

pytestmark = pytest.mark.quick
EXPERTS = {"experts": 128, "experts_used": 2}


@pytest.fixture(params=["diffusion-gemma", "llada-moe"])
def path(request, tmp_path):
    path = tmp_path / "m.gguf"
    if request.param == "llada-moe":
        narrow = {"vocabulary": 512, "layers": 2, "width": 256, "inner": 256, "heads": 2}
        model = replace(published.MASKED["LLaDA-MoE"], kv_heads=2, **narrow, **EXPERTS)
        return published.write_masked(path, model)
    sizes = Sizes(512, 4096, 32, 256, 96, (True, False), 16, 2, 1, global_kv_heads=1)
    gemma.write(path, replace(sizes, expert_inner=96, **EXPERTS))
    return path


def logits_of_steps(path):
    with loaded(path, n_gpu_layers=99, cpu_moe=True) as (backend, context):
        attention = Attention.CANVAS if context.storage.soft else Attention.BIDIRECTIONAL
        segments = [bidirectional(some_tokens(32, seed=seed)) for seed in range(2)]
        return [logits_of(backend, context, replace(s, attention=attention)) for s in segments]


def test_only_chosen_experts_are_uploaded_and_the_logits_are_the_same(path, monkeypatch):
    whole = []
    sent = []
    send = ggml.backend_tensor_set_async

    def counted(backend, tensor, address, offset, size):
        if ggml.is_quantized(header(tensor).type):
            sent.append(size)
        send(backend, tensor, address, offset, size)

    def poisoned(backend, stored, copy, graph, _):
        """An expert that is read without having been uploaded gives NaN."""
        whole.append(ggml.nbytes(stored))
        ggml.backend_tensor_memset(copy, 0xFF, 0, ggml.nbytes(copy))
        return expert_uploads.upload_chosen_experts(backend, stored, copy, graph, None)

    monkeypatch.setattr(runner, "upload_chosen_experts", None)
    plain = logits_of_steps(path)
    monkeypatch.setattr(runner, "upload_chosen_experts", expert_uploads.CopyCallback(poisoned))
    monkeypatch.setattr(ggml, "backend_tensor_set_async", counted)
    found = logits_of_steps(path)
    assert np.isfinite(found).all() and np.array_equal(found, plain)
    assert 0 < sum(sent) < 0.55 * sum(whole)  # 64 choices reach half of the experts at most


@pytest.mark.parametrize("uploading_is_faster", [False, True])
def test_the_faster_way_is_taken_and_logged(path, monkeypatch, uploading_is_faster):
    measure = loading.time_host_experts

    def handicapped(file, placement, *arguments, **options):
        handicap = 0 if placement.may_upload == uploading_is_faster else 1000
        return [time + handicap for time in measure(file, placement, *arguments, **options)]

    monkeypatch.setattr(loading, "time_host_experts", handicapped)
    configure_logs("info")
    with capture_logs() as logs:
        settings = Settings(cpu_moe=True, n_ubatch=32, canvas_length=32)
        backend = loading.plan_backend(path, settings, may_measure=True)
    configure_logs("warning")
    backend.free()
    assert backend.placement.may_upload == uploading_is_faster
    assert ("will be uploaded" in logs[-1]["event"]) == uploading_is_faster
