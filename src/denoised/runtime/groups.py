"""Sorts a step's segments into groups, each of which attends in one operation.

Our CPU kernels take any mix of segments, so there a group is only the rows that a network treats
alike. With ggml's, each segment is a group of its own, with exactly its rows. A GPU replays a graph
only if it has seen the same shapes before. So there the segments of one storage share a group, one
in each stream of the attention, and rows, streams and keys are rounded up to a few sizes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from denoised.runtime.kv_cache import KVCache, KVStorage
from denoised.steps.arrays import ROW_MULTIPLE, padded, rounded_up
from denoised.steps.segment import Attention, Segment

Work = Sequence[tuple[KVCache, Segment]]

_MOST_NARROW_ROWS = 64  # a bidirectional segment with more is wide: a full pass, or nearly one
_NARROW_ROW_UNIT = 32
_WIDE_ROW_UNIT = 128
_LARGEST_MASK = 2048 * 2048  # beyond it, a bidirectional segment runs unpadded and needs none


def bucket(count: int, unit: int) -> int:
    """Rounds up to a multiple of `unit`, with at most four sizes for each doubling."""
    quarter_of_doubling = 1 << max(count.bit_length() - 3, 0)
    return rounded_up(count, max(unit, quarter_of_doubling))


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class GroupShape(NamedTuple):
    """All that the graph knows of a group."""

    storage: KVStorage
    attention: Attention
    conditioned: bool
    size: int  # its rows in the batch
    streams: int
    rows: int  # of each stream
    keys: int  # that each stream has in view, in a global layer
    first_slice: int | None  # None copies the keys in view, so that the slices are inputs
    masked: bool
    drafting: bool  # the draft adapter applies to some of its rows, or if it is padded, may

    @property
    def is_compact(self) -> bool:
        """Whether the batch has fewer rows than the streams, so that attention must spread them."""
        return self.size < self.streams * self.rows

    def keys_in(self, window: int) -> int:
        return min(self.keys, self.storage.length(window))


class Member(NamedTuple):
    index_in_work: int
    cache: KVCache
    segment: Segment
    stream: int
    start: int  # its first row in the group


class Group(NamedTuple):
    shape: GroupShape
    members: list[Member]


def grouped(work: Work, *, pads: bool, most_rows: int, most_keys: int) -> list[Group]:
    """Returns groups with at most `most_rows` rows in all, unless the work itself has more."""
    if pads:
        groups = list(_padded(work, most_rows=most_rows, most_keys=most_keys))
        if sum(group.shape.size for group in groups) <= most_rows:
            return sorted(groups, key=_order)
    groups = [_exact(work, index) for index in range(len(work))]
    return sorted(groups, key=_order)


def joined(work: Work, most_keys: int, stand_in: KVStorage) -> list[Group]:
    """Returns groups for our kernels. Their shapes have no slice or length, so few are built.

    A graph reads only soft embeddings from a storage. All other groups name the same `stand_in`, so
    that one graph serves every context.
    """
    alike: dict[tuple[KVStorage, Attention, bool], list[int]] = defaultdict(list)
    for index, (cache, segment) in enumerate(work):
        storage = cache.storage if segment.conditioned else stand_in
        alike[storage, segment.attention, segment.conditioned].append(index)
    groups = []
    for (storage, attention, conditioned), indices in alike.items():
        members = []
        rows = 0
        has_draft = False
        for index in indices:
            cache, segment = work[index]
            members.append(
                Member(index_in_work=index, cache=cache, segment=segment, stream=0, start=rows)
            )
            rows += len(segment.tokens)
            has_draft |= segment.draft_rows > 0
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
            drafting=has_draft and storage.layout.has_adapter,
        )
        groups.append(Group(shape, members))
    return sorted(groups, key=_order)


def _order(group: Group) -> tuple[int, ...]:
    """Puts those groups side by side that can share the operations around attention."""
    shape = group.shape
    first_slice = -1 if shape.first_slice is None else shape.first_slice
    return shape.attention.value, shape.conditioned, shape.storage.serial, first_slice


def _exact(work: Work, index: int) -> Group:
    """Returns a group of one segment, with no padding rows."""
    cache, segment = work[index]
    rows = len(segment.tokens)
    masked = segment.attention is not Attention.BIDIRECTIONAL
    shape = GroupShape(
        storage=cache.storage,
        attention=segment.attention,
        conditioned=segment.conditioned,
        size=rows,
        streams=1,
        rows=rows,
        keys=padded(segment.kv_length) if masked else segment.kv_length,
        first_slice=cache.slice_index,
        masked=masked,
        drafting=segment.draft_rows > 0 and cache.layout.has_adapter,
    )
    member = Member(index_in_work=index, cache=cache, segment=segment, stream=0, start=0)
    return Group(shape, [member])


def _padded(work: Work, *, most_rows: int, most_keys: int) -> Iterator[Group]:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    slice_indices = [cache.slice_index for cache, _ in work]
    for index in sorted(range(len(work)), key=slice_indices.__getitem__):
        cache, segment = work[index]
        is_large = len(segment.tokens) * segment.kv_length > _LARGEST_MASK
        if segment.attention is Attention.BIDIRECTIONAL and is_large:
            yield _exact(work, index)
        elif segment.attention is Attention.CAUSAL:  # alone, as its mask has a row for each token
            alike[index].append(index)
        else:
            alike[cache.storage, segment.attention, _is_wide(segment)].append(index)
    for indices in alike.values():
        yield from _shared(work, indices, most_rows=most_rows, most_keys=most_keys)


def _is_wide(segment: Segment) -> bool:
    return segment.attention is Attention.BIDIRECTIONAL and len(segment.tokens) > _MOST_NARROW_ROWS


def _shared(work: Work, indices: list[int], *, most_rows: int, most_keys: int) -> Iterator[Group]:
    """Yields one group of these segments, or splits them if it would outgrow the largest step.

    The segments are alike, and in the order of their slices.
    """
    caches, segments = zip(*(work[index] for index in indices), strict=True)
    storage = caches[0].storage
    attention = segments[0].attention
    is_wide = _is_wide(segments[0])
    unit = _WIDE_ROW_UNIT if is_wide else _NARROW_ROW_UNIT
    counts = [len(segment.tokens) for segment in segments]
    rows = bucket(max(counts), unit)
    keys = padded(max(segment.kv_length for segment in segments))
    if attention is not Attention.CAUSAL:
        keys = max(keys, min(bucket(keys, ROW_MULTIPLE), storage.tokens, most_keys))

    if is_wide and storage.slices > 1:
        # Beside the products of so many rows, a copy of the keys costs next to nothing.
        first_slice = None
        streams = bucket(len(indices), 1)
        own_streams = list(range(len(indices)))
        buffer_rows = streams * max(rows, keys)
    else:
        slices = _slices_around(caches[0].slice_index, caches[-1].slice_index, storage)
        first_slice = slices.start
        streams = len(slices)
        own_streams = [cache.slice_index - slices.start for cache in caches]
        buffer_rows = streams * rows
    if len(indices) > 1 and buffer_rows > most_rows:
        middle = power_of_two(streams) // 2
        lower = len([stream for stream in own_streams if stream < middle])
        for half in indices[:lower], indices[lower:]:
            yield from _shared(work, half, most_rows=most_rows, most_keys=most_keys)
        return

    # The batch's rows are rounded up in quarters of the streams' rows.
    quarter = streams * rows // 4 // unit * unit
    shape = GroupShape(
        storage=storage,
        attention=attention,
        conditioned=attention is Attention.CANVAS and bool(storage.soft),
        size=min(bucket(sum(counts), max(unit, quarter)), streams * rows),
        streams=streams,
        rows=rows,
        keys=keys,
        first_slice=first_slice,
        masked=True,
        drafting=attention is Attention.BLOCK and storage.layout.has_adapter,
    )
    is_compact = shape.is_compact
    members = []
    filled = 0
    for index, stream in zip(indices, own_streams, strict=True):
        cache, segment = work[index]
        start = filled if is_compact else stream * rows
        members.append(
            Member(index_in_work=index, cache=cache, segment=segment, stream=stream, start=start)
        )
        filled += len(segment.tokens)
    yield Group(shape, members)


def _slices_around(low: int, high: int, storage: KVStorage) -> range:
    """Returns the smallest range that holds both slices, and is aligned to a power of two."""
    length = 1 << (low ^ high).bit_length()
    first = low // length * length
    return range(first, min(first + length, storage.slices))
