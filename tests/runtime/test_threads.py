import itertools
import threading
import time

import pytest

from ctrlr.runtime.threads import Chores, in_background, ordered_map


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_and_then_the_error_arrive_in_order(threads):
    def slow_at_first(number):
        time.sleep(0.01 * (number < 3))
        return 1 / (20 - number)

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(ordered_map(slow_at_first, range(40), threads))
    assert seen == [1 / (20 - number) for number in range(20)]


def test_an_error_of_the_source_comes_after_its_items():
    def items():
        yield from range(5)
        raise OSError

    results = ordered_map(str, items(), 3)
    assert list(itertools.islice(results, 5)) == list("01234")
    with pytest.raises(OSError):
        next(results)


def test_threads_keep_near_their_reader_and_stop_with_it():
    before, counter = set(threading.enumerate()), itertools.count()
    results = in_background(counter, ahead=3)
    assert next(results) == 0
    (worker,) = set(threading.enumerate()) - before
    results.close()
    worker.join(30)
    assert not worker.is_alive() and next(counter) <= 4


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_chores_are_all_done_and_a_failure_is_not_lost(threads):
    chores, done = Chores(threads), []
    for number in range(10):
        chores.add(done.append, number)
    chores.wait()
    assert sorted(done) == list(range(10))
    with pytest.raises(ZeroDivisionError):
        chores.add(divmod, 1, 0)
        chores.wait()
    chores.close()
