import tracemalloc
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from harness.translate.state import BLOCK_BYTES, UNPACKED_ROW_COUNT, LiveRows
from hibiki_assets import fixtures

TEXTS = st.text('ab "\\\n\u2028語', max_size=4) | st.just("x" * BLOCK_BYTES)


@given(st.lists(st.tuples(st.integers(0, 8), st.lists(TEXTS, max_size=6).map(tuple))))
def test_live_rows_behave_like_a_list(updates):
    rows, expected = LiveRows(), []
    for kept, after in updates:
        assert rows.replace(kept, after) == tuple(expected[kept:])
        expected[kept:] = after
        assert (len(rows), list(rows)) == (len(expected), expected)
        for row_slice in (
            slice(-UNPACKED_ROW_COUNT, None),
            slice(-2, 4),
            slice(-1, None, -1),
            slice(1, None),
        ):
            assert rows[row_slice] == expected[row_slice]
        assert [rows[index] for index in range(-len(expected), len(expected))] == expected * 2


def test_a_long_history_takes_less_memory_than_its_text():
    rows, random_generator = LiveRows(), Random(0)
    vocabulary = [word for clip in fixtures.clips().values() for word in clip.text.split()]
    texts = [" ".join(random_generator.choices(vocabulary, k=12)).encode() for _ in range(2000)]
    tracemalloc.start()
    for kept, text in enumerate(texts):
        rows.replace(kept, (text.decode(), "in flight"))
    used_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used_bytes < 0.7 * sum(map(len, texts))
    assert [row.encode() for row in rows] == [*texts, b"in flight"]
