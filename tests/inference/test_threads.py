import threading

import pytest

from emvb.inference.threads import spread


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("size", [1, 3, 400])
def test_results_keep_the_order_of_the_items(threads, size):
    assert list(spread(lambda x: x * x, range(size), threads)) == [x * x for x in range(size)]


def test_the_calls_overlap():
    meeting = threading.Barrier(3, timeout=30)
    assert sorted(spread(lambda _: meeting.wait(), range(3), 3)) == [0, 1, 2]


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_on_any_thread_reaches_the_caller(in_caller):
    meeting, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def job(_):
        meeting.wait()
        if (threading.current_thread() is caller) == in_caller:
            raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        list(spread(job, range(2), 2))


def test_a_call_may_spread_calls_of_its_own():
    sums = spread(lambda n: sum(spread(abs, range(n), 2)), range(1, 9), 2)
    assert list(sums) == [n * (n - 1) // 2 for n in range(1, 9)]
