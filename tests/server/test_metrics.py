import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
PROMTOOL = shutil.which("promtool", path=f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}")


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_follow_the_requests(serve):
    server = serve("--context-pool-size", 2, "-np", 1, "--context-pool-strict")
    done = server.closing_record(server.complete("abc", max_tokens=8, diffusion_steps=2))
    server.complete("x" * 5000)
    with server.endless_request(n=2):
        found = samples(server)
    expected = {
        ("denoised_prompt_tokens_total",): 3,
        ("denoised_generated_tokens_total",): 8,
        ("denoised_steps_total",): done["steps"],
        ("denoised_tokens_per_step_sum",): 8 / done["steps"],
        ("denoised_requests_total", "length"): 1,
        ("denoised_rejections_total", "context_length_exceeded"): 1,
        ("denoised_request_latency_seconds_sum",): done["timing_s"]["total"],
        ("denoised_time_to_first_token_seconds_count",): 1,
        ("denoised_queue_time_seconds_count",): 1,
        ("denoised_pool_hits_total",): 2,
        ("denoised_pool_misses_total",): 0,
        ("denoised_memory_bytes", "CPU", "model"): server.memory()["model_memory_bytes"],
        ("vllm:num_requests_running", "tiny"): 1,
        ("vllm:num_requests_waiting", "tiny"): 1,
        ("vllm:kv_cache_usage_perc", "tiny"): 0.5,
    }
    assert {key: found[key] for key in expected} == expected
    server.assert_all_released()
    assert samples(server)["denoised_requests_total", "cancelled"] == 1


def test_a_busy_pool_does_not_tell_routers_that_the_server_is_full(serve):
    server = serve("--context-pool-size", 1)
    with server.endless_request(n=2):
        assert 0 < samples(server)["vllm:kv_cache_usage_perc", "tiny"] < 0.5


def test_alerts_and_docs_name_the_metrics_that_exist(tiny):
    text = tiny.http.get("/metrics").text
    alerts, page = (
        (ROOT / name).read_text() for name in ("configs/alerts.yaml", "docs/operations.md")
    )
    assert all(f"\n{name}" in text for name in re.findall(r"denoised_\w+", alerts))
    assert all(name.removeprefix("denoised_") in page for name in re.findall(r"# TYPE (\S+)", text))
    assert all(name in page for name in re.findall(r"alert: (\w+)", alerts))


@pytest.mark.skipif(not PROMTOOL, reason="run scripts/fetch-promtool")
def test_promtool_accepts_the_rules_and_our_output(tiny):
    subprocess.run(
        [PROMTOOL, "check", "rules", ROOT / "configs/alerts.yaml"], check=True, capture_output=True
    )
    text = tiny.http.get("/metrics").text
    result = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True
    )
    # It frowns on the colon in the names of vLLM and llama-server, which their readers need.
    complaints = (result.stdout + result.stderr).splitlines()
    assert {line.partition(":")[0] for line in complaints} == {"vllm", "llamacpp"}
    assert all("should not contain ':'" in line for line in complaints)
