"""Sorts a step's segments into groups, each of which attends in one operation.

Our CPU kernels take any mix of segments, so there a group is only the rows that a network treats
alike. With ggml's, each segment is a group of its own, with exactly its rows. A GPU replays a graph
only if it has seen the same shapes before. So there the segments of one storage share a group, one
in each stream of the attention, and rows, streams and keys are rounded up to a few sizes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from denoised.runtime.kv_cache import KVCache, KVStorage
from denoised.steps.arrays import ROW_MULTIPLE, padded, rounded_up
from denoised.steps.segment import Attention, Segment

Work = Sequence[tuple[KVCache, Segment]]

_NARROW = 64  # a bidirectional segment with more rows is a full pass, or nearly one
_FEWEST_ROWS, _FEWEST_WIDE_ROWS = 32, 128
LARGEST_MASK = 2048 * 2048  # beyond it, a bidirectional segment runs unpadded and needs none


def bucket(count: int, unit: int) -> int:
    """Rounds up to a multiple of `unit`, with at most four sizes for each doubling."""
    return rounded_up(count, max(unit, 1 << max(count.bit_length() - 3, 0)))


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class GroupShape(NamedTuple):
    """All that the graph knows of a group."""

    storage: KVStorage
    attention: Attention
    conditioned: bool
    size: int  # its rows in the batch
    streams: int
    rows: int  # of each stream; if that makes more than `size`, they are gathered for attention
    keys: int  # that each stream has in view, in a global layer
    first_slice: int | None  # None copies the keys in view, so that the slices are inputs
    masked: bool
    drafting: bool  # the draft adapter applies to some of its rows, or if it is padded, may

    @property
    def is_packed(self) -> bool:
        return self.size < self.streams * self.rows

    def keys_in(self, window: int) -> int:
        return min(self.keys, self.storage.length(window))


class Member(NamedTuple):
    index_in_work: int
    cache: KVCache
    segment: Segment
    stream: int
    start: int  # its first row in the group


@dataclass(frozen=True)
class Group:
    shape: GroupShape
    members: list[Member]


def grouped(work: Work, *, pads: bool, most_rows: int, most_keys: int) -> list[Group]:
    """Returns groups with at most `most_rows` rows in all, unless the work itself has more."""
    groups = list(_padded(work, most_rows, most_keys)) if pads else []
    if not 0 < sum(group.shape.size for group in groups) <= most_rows:
        groups = [_exact(work, index) for index in range(len(work))]
    return sorted(groups, key=_order)


def joined(work: Work, most_keys: int) -> list[Group]:
    """Returns groups for our kernels. Their shapes have no slice or length, so few are built."""
    alike = defaultdict[tuple[KVStorage, Attention, bool], list[Member]](list)
    for index, (cache, segment) in enumerate(work):
        members = alike[cache.storage, segment.attention, segment.conditioned]
        start = sum(len(member.segment.tokens) for member in members)
        members.append(Member(index, cache, segment, stream=0, start=start))
    groups = []
    for (storage, attention, conditioned), members in alike.items():
        rows = sum(len(member.segment.tokens) for member in members)
        drafts = any(member.segment.draft_rows for member in members)
        shape = GroupShape(
            storage=storage,
            attention=attention,
            conditioned=conditioned,
            size=rows,
            streams=1,
            rows=rows,
            keys=most_keys,
            first_slice=None,
            masked=False,
            drafting=drafts and storage.layout.has_adapter,
        )
        groups.append(Group(shape, members))
    return sorted(groups, key=_order)


def _order(group: Group) -> tuple[int, ...]:
    """Puts those side by side that can share the operations around attention."""
    shape = group.shape
    first = -1 if shape.first_slice is None else shape.first_slice
    return shape.attention.value, shape.conditioned, shape.storage.serial, first


def _exact(work: Work, index: int) -> Group:
    cache, segment = work[index]
    rows, masked = len(segment.tokens), segment.attention is not Attention.BIDIRECTIONAL
    keys = padded(segment.kv_length) if masked else segment.kv_length
    kind = cache.storage, segment.attention, segment.conditioned
    drafting = segment.draft_rows > 0 and cache.layout.has_adapter
    shape = GroupShape(*kind, rows, 1, rows, keys, cache.slice_index, masked, drafting)
    return Group(shape, [Member(index, cache, segment, 0, 0)])


def _padded(work: Work, most_rows: int, most_keys: int) -> Iterator[Group]:
    alike = defaultdict[Hashable, list[int]](list)
    for index, (cache, segment) in sorted(enumerate(work), key=lambda each: each[1][0].slice_index):
        is_large = len(segment.tokens) * segment.kv_length > LARGEST_MASK
        if segment.attention is Attention.BIDIRECTIONAL and is_large:
            yield _exact(work, index)
        elif segment.attention is Attention.CAUSAL:  # its mask has a row for each token
            alike[index].append(index)
        else:
            alike[cache.storage, segment.attention, _is_wide(segment)].append(index)
    for indices in alike.values():
        yield from _shared(work, indices, most_rows, most_keys)


def _is_wide(segment: Segment) -> bool:
    return segment.attention is Attention.BIDIRECTIONAL and len(segment.tokens) > _NARROW


def _shared(work: Work, indices: list[int], most_rows: int, most_keys: int) -> Iterator[Group]:
    """One group for them all, or for each half if it would outgrow the largest step's buffers."""
    caches, segments = zip(*(work[index] for index in indices), strict=True)
    storage, attention, is_wide = caches[0].storage, segments[0].attention, _is_wide(segments[0])
    counts = [len(segment.tokens) for segment in segments]
    unit = _FEWEST_WIDE_ROWS if is_wide else _FEWEST_ROWS
    rows, keys = bucket(max(counts), unit), max(padded(each.kv_length) for each in segments)
    if attention is not Attention.CAUSAL:
        keys = max(keys, min(bucket(keys, ROW_MULTIPLE), storage.tokens, most_keys))

    # Beside the products of so many rows, a copy of the keys costs next to nothing.
    copies = is_wide and storage.slices > 1
    if copies:
        first_slice, streams, places = None, bucket(len(indices), 1), list(range(len(indices)))
    else:
        first_slice, streams = _slices_around(
            caches[0].slice_index, caches[-1].slice_index, storage
        )
        places = [cache.slice_index - first_slice for cache in caches]
    if len(indices) > 1 and streams * max(rows, keys * copies) > most_rows:
        low = sum(2 * place < power_of_two(streams) for place in places)
        for half in indices[:low], indices[low:]:
            yield from _shared(work, half, most_rows, most_keys)
        return

    size = min(bucket(sum(counts), max(unit, streams * rows // 4 // unit * unit)), streams * rows)
    conditioned = attention is Attention.CANVAS and bool(storage.soft)
    kind = storage, attention, conditioned
    drafting = attention is Attention.BLOCK and storage.layout.has_adapter
    shape = GroupShape(*kind, size, streams, rows, keys, first_slice, True, drafting)
    starts = [sum(counts[:at]) if shape.is_packed else p * rows for at, p in enumerate(places)]
    yield Group(shape, list(map(Member, indices, caches, segments, places, starts)))


def _slices_around(low: int, high: int, storage: KVStorage) -> tuple[int, int]:
    """The start and the length of the smallest aligned range that holds both slices."""
    length = 1 << (low ^ high).bit_length()
    first = low // length * length
    return first, min(length, storage.slices - first)
