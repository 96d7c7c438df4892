import gc

import pytest

from nbtools.base.interpreter import call_with_reserved_stack, pause_garbage_collection


def test_the_collector_is_left_as_it_was_found_also_after_an_error():
    with pytest.raises(KeyboardInterrupt), pause_garbage_collection():
        with pause_garbage_collection():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled()


def test_calls_at_any_depth_of_a_reserved_stack_map_no_memory():
    resource = pytest.importorskip("resource", reason="It counts page faults.")

    def descend(depth):
        for _ in range(100 if depth else 0):
            descend(0)
        return depth and descend(depth - 1) + 1

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert call_with_reserved_stack(lambda: descend(600)) == 600
    # Each end of an ordinary chunk would cost a hundred, and there would be four.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100
