from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.script import expand_script
from harness.translate.chunker import BYTES_PER_MS, AudioChunker


def send_all(chunker, *blocks):
    sends = [
        send for block in blocks for send in expand_script(chunker.send_audio(memoryview(block)))
    ]
    return sends + list(chunker.drain())


@given(
    sizes=st.lists(st.integers(20, 1000), min_size=1, max_size=4),
    origin=st.integers(0, 1 << 45),
    lengths=st.lists(st.integers(0, 20_000), min_size=1, max_size=5),
)
def test_all_audio_is_sent_in_order_when_its_last_sample_is_captured(sizes, origin, lengths):
    blocks = [bytes([index + 1]) * (4 * samples) for index, samples in enumerate(lengths)]
    sends = send_all(AudioChunker(sizes, origin), *blocks)
    assert b"".join(send.attachment for send in sends).rstrip(b"\0") == b"".join(blocks)
    position = origin
    for send in sends:
        length = send.message.until_ms - position
        assert send.message.from_ms == position
        assert len(send.attachment) == length * BYTES_PER_MS
        assert 20 <= length <= 1000
        position += length
        assert send.due == pytest.approx((position - origin) / 1000)


@given(parts=st.lists(st.tuples(st.booleans(), st.integers(0, 400)), max_size=8))
def test_send_slice_yields_the_same_chunks_as_send_audio(parts):
    source = memoryview(Random(0).randbytes(3300 * BYTES_PER_MS))
    block_chunker, slice_chunker, start = AudioChunker(), AudioChunker(), 0
    for restarts, ms in parts:
        start, size = 0 if restarts else start, ms * BYTES_PER_MS
        expected = list(expand_script(block_chunker.send_audio(source[start : start + size])))
        sends = list(expand_script(slice_chunker.send_slice(source, start, size)))
        assert [(s.message, s.attachment) for s in sends] == [
            (s.message, s.attachment) for s in expected
        ]
        assert (slice_chunker.position_ms, slice_chunker.due) == pytest.approx(
            (block_chunker.position_ms, block_chunker.due)
        )
        start += size


def test_a_chunk_that_spans_adjacent_slices_is_not_copied():
    size, chunker = 150 * BYTES_PER_MS, AudioChunker()
    source = memoryview(bytes(2 * size))
    steps = [*chunker.send_slice(source, 0, size), *chunker.send_slice(source, size, size)]
    assert [send.attachment.obj is source.obj for send in expand_script(steps)] == [True] * 3


def test_delayed_chunks_are_sent_in_a_burst():
    chunker = AudioChunker()
    chunker.delay_sends(250)
    due_times = [send.due for send in send_all(chunker, bytes(400 * BYTES_PER_MS))]
    assert due_times == pytest.approx([0.25, 0.25, 0.3, 0.4])
