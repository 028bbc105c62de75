"""No request holds up another for long."""

from harness.server import events_of


def test_a_request_that_waits_for_other_programs_is_passed_and_then_refused(serve, threads):
    flags = "--bytes-per-token", 1 << 20, "--context-pool-size", 1, "--context-pool-n-ctx", 64
    server = serve(*flags, "--memory-safety-margin-mb", 1, "--free-memory-timeout", 2)
    (host,) = server.memory()["devices"]
    within_the_budget = (host["limit_bytes"] - host["model_bytes"] - host["pool_bytes"] >> 20) - 8
    head = threads.submit(server.complete, "Hi", n_ctx=within_the_budget, max_tokens=1)
    server.wait_for_memory(queued_requests=1)
    passing = server.complete("Hi", max_tokens=1)
    assert (passing.status_code, head.result().status_code) == (200, 503)
    assert "other programs" in head.result().text and head.result().headers["retry-after"]
    assert server.closing_record(head.result())["waited_for"] == ["free_memory"]
    assert [each["request_id"] for each in server.records("request_memory_admitted")] == [2]
    server.assert_all_released()


def test_many_slow_choices_leave_a_context_and_the_queue_to_others(serve):
    server = serve(
        "--context-pool-size", 4, "--context-pool-strict", "--max-queue-requests", 3, "-t", 1
    )
    with server.endless_request(n=128):
        server.wait_for_memory(active_requests=3, queued_requests=1)
        assert server.complete(max_tokens=2).status_code == 200
        with server.endless_request(n=128):
            server.wait_for_memory(active_requests=4, queued_requests=2)
    server.assert_all_released()


def test_the_shorter_of_two_deadlines_ends_a_request_running_or_queued(serve):
    server = serve("-np", 1, "--request-timeout", 1)
    with server.held_request(n=128, request_timeout=600) as running:
        queued = server.complete(request_timeout=0.2)
        *_, last = events_of(running)
    assert (queued.status_code, queued.json()["error"]["code"]) == (504, "deadline_exceeded")
    assert "within 1 s" in last["error"]["message"]
    records = map(server.closing_record, (queued, running))
    assert [each["request_timeout_ms"] for each in records] == [200, 1000]
    assert server.complete(max_tokens=1, request_timeout=60).is_success
    server.assert_all_released()
