"""A router's view of the prompt cache, built from its events."""

import asyncio
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from denoised.engine.messages import CacheChanged
from denoised.serving.kv_events import CacheEvents
from denoised.settings import Settings
from harness.server import PATIENCE, refusal
from tests.server.test_prompt_caching import LONG, QUICK, cached


@pytest.fixture
def connect():
    with zmq.Context() as context, ExitStack() as sockets:

        def socket(kind):
            made = sockets.enter_context(context.socket(kind))
            made.rcvtimeo, made.linger = 1000 * PATIENCE, 0
            return made

        yield socket


class Router:
    def __init__(self, socket):
        self.socket, self.prefixes, self.batches = socket, {}, []

    def read_until(self, kind):
        while True:
            topic, number, batch = self.socket.recv_multipart()
            self.batches.append([topic, number, batch])
            events = msgspec.msgpack.decode(batch)[1]
            for event in events:
                self._apply(event)
            if any(event["type"] == kind for event in events):
                return

    def known(self, tokens):
        return max((len(p) for p in self.prefixes.values() if tokens[: len(p)] == p), default=0)

    def _apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.prefixes.clear()
        elif event["type"] == "BlockRemoved":
            for name in event["block_hashes"]:
                del self.prefixes[name]
        else:
            parent, size = event["parent_block_hash"], event["block_size"]
            before = self.prefixes[parent] if parent else []
            assert len(event["token_ids"]) == size * len(event["block_hashes"])
            for count, name in enumerate(event["block_hashes"], 1):
                self.prefixes[name] = before + event["token_ids"][: count * size]


def test_a_router_knows_what_a_request_will_find_cached(serve, toy_file, connect, tmp_path_factory):
    router, replay = Router(connect(zmq.SUB)), f"ipc://{tmp_path_factory.mktemp('z')}/r"
    router.socket.subscribe("kv@")
    endpoint = f"tcp://127.0.0.1:{router.socket.bind_to_random_port('tcp://127.0.0.1')}"
    events = "--kv-events", endpoint, "--kv-events-topic", "kv@a@m", "--kv-events-replay", replay
    server = serve(
        *QUICK, *events, "-np", 1, "--cache-ram", 1, "-ub", 4096, model=toy_file, wait=False
    )
    router.read_until("AllBlocksCleared")

    def tokens(text):
        (rendered,) = server.http.post("/v1/completions/render", json={"prompt": text}).json()
        return rendered["token_ids"]

    for text in (LONG, LONG + "And more. " * 4):
        assert router.known(tokens(text)) == cached(server.complete(text))
        router.read_until("BlockStored")
    assert router.known(tokens(LONG)) == cached(server.complete(LONG)) > 0
    for index in range(3):  # these fill the cache
        server.complete(f"{index} " * 500).raise_for_status()
    while router.known(tokens(LONG)):
        router.read_until("BlockRemoved")
    assert cached(server.complete(LONG)) == 0
    server.engine.kill()
    router.read_until("AllBlocksCleared")

    asking = connect(zmq.DEALER)
    asking.connect(replay)
    asking.send_multipart([b"", router.batches[1][1]])
    missed = [asking.recv_multipart()[1:] for _ in router.batches]
    assert missed == [*router.batches[1:], [b"", b"\xff" * 8, b""]]


def test_a_bad_endpoint_is_refused(tiny_file):
    assert "cannot use 5557 for --kv-events" in refusal("-m", tiny_file, "--kv-events", "5557")


def test_a_replay_lets_other_tasks_run(connect, tmp_path):
    async def turns_during_a_replay():
        options = Settings(kv_events_replay=f"ipc://{tmp_path}/replay")
        events = CacheEvents(options, f"ipc://{tmp_path}/events")
        for _ in range(200):
            events.publish(CacheChanged(cleared=True))
        turns, seen_at, send = 0, set(), events._replay.send_multipart
        events._replay.send_multipart = lambda frames: seen_at.add(turns) or send(frames)
        replaying, asking = asyncio.create_task(events.replay()), connect(zmq.DEALER)
        asking.connect(options.kv_events_replay)
        asking.send_multipart([b"", bytes(8)])
        while not (asking.poll(0) and asking.recv_multipart()[-1] == b""):
            turns += 1
            await asyncio.sleep(0)
        replaying.cancel()
        events.close()
        return seen_at

    assert len(asyncio.run(turns_during_a_replay())) == 201
