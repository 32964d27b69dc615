import gc
import weakref

from harness.load.generator import OBJECTS_PER_STREAM, SPARE_OBJECTS, collect_garbage_if_needed


class Cycle:
    def __init__(self):
        self.reference = self


def test_cycles_are_collected_once_the_streams_cannot_account_for_them():
    gc.collect()
    gc.disable()
    try:
        first = weakref.ref(Cycle())
        for _ in range(SPARE_OBJECTS + 10 * OBJECTS_PER_STREAM):
            Cycle()
        collect_garbage_if_needed(stream_count=1000)
        assert first() is not None
        collect_garbage_if_needed(stream_count=5)
        assert first() is None
    finally:
        gc.enable()
