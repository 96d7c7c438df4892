import gc

import pytest

from nbtools.base.interpreter import (
    call_with_reserved_stack,
    deferring_full_collections,
    importing_without_collections,
    pause_garbage_collection,
)


def test_the_collector_is_left_as_it_was_found_also_after_an_error():
    with pytest.raises(KeyboardInterrupt), pause_garbage_collection():
        with pause_garbage_collection():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled()


def test_an_import_leaves_the_collector_on_and_what_the_user_froze_frozen():
    kept = []
    gc.collect()
    gc.freeze()
    with importing_without_collections():
        assert not gc.isenabled()
    assert gc.isenabled()
    assert not any(each is kept for each in gc.get_objects())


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


def test_full_collections_wait_for_the_end_of_a_load_and_resume_after_an_error():
    def count():
        return gc.get_stats()[2]["collections"]

    thresholds = gc.get_threshold()
    with pytest.raises(KeyError), deferring_full_collections():
        before = count()
        kept = [[] for _ in range(len(gc.get_objects()) // 2 + 200_000)]
        assert count() == before
        raise KeyError(len(kept))
    assert gc.get_threshold() == thresholds
