"""Publishes the prompt cache's events as vLLM does, for routers that follow a replica's cache.

A message is three ZeroMQ frames: the topic, a sequence number, and a batch in MessagePack.
"""

import asyncio
import time
from collections import deque
from itertools import count
from typing import Any

import msgspec

from denoised.engine.messages import CacheChanged
from denoised.errors import StartupError
from denoised.runtime.kv_cache import BLOCK_TOKENS
from denoised.settings.server import LogOptions

_REPLAY_BYTES = 32 << 20
_MOST_QUEUED = 10_000  # batches, for a subscriber that does not read
_END_OF_REPLAY = b"\xff" * 8
_MEDIUM = "GPU"  # routers take this for the main cache, wherever that is


class CacheEvents:
    def __init__(self, options: LogOptions, endpoint: str) -> None:
        try:
            import zmq.asyncio
        except ImportError:
            raise StartupError('--kv-events needs pyzmq; run pip install ".[events]"') from None
        self._context = zmq.Context[zmq.Socket[bytes]]()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, _MOST_QUEUED)
        self._topic = options.kv_events_topic.encode()
        self._numbers = count()
        self._recent: deque[tuple[bytes, bytes]] = deque()
        self._recent_bytes = 0
        self._socket = self._context.socket(zmq.PUB)
        self._replay = None
        try:
            listens = "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")
            if listens:
                self._socket.bind(endpoint)
            else:
                self._socket.connect(endpoint)
            if options.kv_events_replay:
                endpoint = options.kv_events_replay
                self._replay = zmq.asyncio.Socket(self._context, zmq.ROUTER)
                self._replay.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            advice = "give one like tcp://*:5557"
            raise StartupError(
                f"cannot use {endpoint} for --kv-events: {error}; {advice}"
            ) from None

    def publish(self, change: CacheChanged) -> None:
        events: list[dict[str, Any]] = [{"type": "AllBlocksCleared"}] if change.cleared else []
        for stored in change.stored:
            events.append(
                {
                    "type": "BlockStored",
                    "block_hashes": list(map(_hash, stored.names)),
                    "parent_block_hash": stored.parent and _hash(stored.parent),
                    "token_ids": stored.tokens.tolist(),
                    "block_size": BLOCK_TOKENS,
                    "lora_id": None,
                    "medium": _MEDIUM,
                    "lora_name": None,
                }
            )
        if change.removed:
            hashes = list(map(_hash, change.removed))
            events.append({"type": "BlockRemoved", "block_hashes": hashes, "medium": _MEDIUM})
        number = next(self._numbers).to_bytes(8)
        batch = msgspec.msgpack.encode([time.time(), events, 0])
        self._socket.send_multipart([self._topic, number, batch])
        if self._replay:
            self._remember(number, batch)

    async def replay(self) -> None:
        """Answers each subscriber that sends the first sequence number that it lacks."""
        while self._replay:
            *sender, first = await self._replay.recv_multipart()
            missed = [(number, batch) for number, batch in self._recent if number >= first]
            for number, batch in missed:
                await self._replay.send_multipart([*sender, self._topic, number, batch])
                await asyncio.sleep(0)  # a send that need not wait lets no other task run
            await self._replay.send_multipart([*sender, b"", _END_OF_REPLAY, b""])
            await asyncio.sleep(0)

    def close(self) -> None:
        for socket in filter(None, (self._socket, self._replay)):
            socket.close(linger=0)
        self._context.term()

    def _remember(self, number: bytes, batch: bytes) -> None:
        self._recent.append((number, batch))
        self._recent_bytes += len(batch)
        while self._recent_bytes > _REPLAY_BYTES or len(self._recent) >= _MOST_QUEUED:
            self._recent_bytes -= len(self._recent.popleft()[1])


def _hash(name: bytes) -> int:
    return int.from_bytes(name[-8:])
