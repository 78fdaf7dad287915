import itertools
import threading

import pytest
import torch

from lit_shift.preprocessing.threads import on_threads
from tests.support import using_threads


def test_each_thread_keeps_to_one_core_and_the_program_keeps_its_own_number():
    with using_threads(3):
        assert {*on_threads(lambda _: torch.get_num_threads(), range(9), 2)} == {1}
        found = []
        later = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert found == [3] == [torch.get_num_threads()]


def test_results_and_errors_come_in_order_and_little_is_read_ahead():
    items, before = itertools.count(), threading.active_count()
    results = on_threads(lambda n: 1 / (5 - n), items, 2)
    assert [*itertools.islice(results, 5)] == [1 / 5, 1 / 4, 1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(items) <= 10 and threading.active_count() == before
