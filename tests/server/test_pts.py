from hypothesis import given, settings
from hypothesis import strategies as st

from reference_server.pipeline.pts import PtsMap

origins = st.sampled_from([0, 1, -5000, 2**32 + 7, 1_800_000_000_000])
chunk_lists = st.lists(st.tuples(st.integers(32, 20_000), st.sampled_from([0, 0, 0, 3, 60_000])))


@settings(derandomize=True, deadline=None)
@given(origins, chunk_lists, st.booleans(), st.randoms())
def test_sample_position_maps_to_client_pts(origin, sizes, inclusive, random):
    pts, position, gaps, probes = PtsMap(), 0, 0, []
    for size, gap in sizes:
        gaps += gap
        last_ms = origin + gaps + (position + size - inclusive) // 16
        pts.add(size, origin + gaps + position // 16, last_ms)
        sample = position + random.randrange(size)
        probes.append((sample, origin + gaps + sample // 16))
        position += size
        assert pts.get_span(0, position)[1] <= last_ms
    for sample, expected_ms in probes:
        start, end = pts.get_span(sample, sample + 1)
        assert abs(start - expected_ms) <= 1
        assert start <= end <= expected_ms + 1


def test_hour_of_unaligned_chunks_has_no_drift_or_memory_growth():
    pts = PtsMap()
    for first in range(0, 3600 * 16_000, 1001):
        pts.add(1001, 500 + first // 16, 500 + (first + 1000) // 16)
    assert pts.get_span(3599 * 16_000, 3599 * 16_000 + 160) == (3_599_500, 3_599_510)
    assert len(pts._runs) == 1


def test_span_ending_at_pts_gap_excludes_gap():
    pts = PtsMap()
    pts.add(1600, 1000, 1100)
    pts.add(1600, 9000, 9100)
    assert (pts.get_span(0, 1600), pts.get_span(1600, 3200)) == ((1000, 1100), (9000, 9100))
    pts.discard_before(1600)
    assert pts.get_span(1600, 3200) == (9000, 9100)


def test_chunks_without_pts_do_not_extend_pts_range():
    pts = PtsMap()
    pts.add(1600, 0, 0)
    assert pts.get_span(0, 1600) == (0, 0)
    pts.add(1600, 7000, 7100)
    pts.add(1600, 0, 0)
    assert pts.get_span(0, 4800) == (7000, 7100)


def test_decreasing_pts_does_not_invert_span():
    pts = PtsMap()
    pts.add(1600, 5000, 5100)
    pts.add(1600, 100, 200)
    assert pts.get_span(0, 3200) == (5000, 5000)
