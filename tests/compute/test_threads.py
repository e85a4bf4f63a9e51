import threading

import pytest

from tempreg.compute.parallel import map_pipelined


def test_items_are_prepared_together_and_finished_in_order():
    last_is_ready = threading.Event()
    finished = []

    def prepare(item):
        assert last_is_ready.wait(30) if item < 2 else not last_is_ready.set()
        return -item

    def finish(item, prepared):
        finished.append(item)
        return prepared

    assert list(map_pipelined(prepare, finish, range(9), 3)) == [-item for item in range(9)]
    assert finished == list(range(9))


def test_an_item_is_finished_while_the_next_is_still_being_made():
    finished = threading.Event()

    def items():
        yield 0
        assert finished.wait(30)
        yield 1

    assert len(list(map_pipelined(str, lambda *_: finished.set(), items(), 3))) == 2


@pytest.mark.parametrize("threads", [1, 3])
def test_none_is_finished_after_one_that_failed(threads):
    finished = []
    with pytest.raises(ZeroDivisionError):
        list(
            map_pipelined(lambda n: 1 / (n - 2), lambda n, _: finished.append(n), range(9), threads)
        )
    assert finished == [0, 1]
