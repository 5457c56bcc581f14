import gc
import sys
import threading
import time

import pytest

from mfu_monitor.safety.instances import instances_of


class Kind:
    pass


class Subclass(Kind):
    pass


class Lazy:
    @property
    def __class__(self):
        raise AssertionError("it was woken")


def test_the_instances_are_found_and_nothing_is_woken():
    made = Kind(), Subclass(), Lazy()
    assert set(instances_of(Kind)) == set(made[:2])


def plainly(kind):
    everything = gc.get_objects()
    time.sleep(0.001)  # as a loop over so many does
    return [each for each in everything if type(each) is kind]


@pytest.mark.parametrize(("find", "breaks"), [(plainly, True), (instances_of, False)])
def test_a_tuple_that_another_thread_is_filling_is_not_broken(find, breaks):
    errors, is_over = [], threading.Event()

    def fill():
        while not is_over.is_set():
            try:
                tuple(time.sleep(0) for _ in range(3))
            except SystemError as error:
                errors.append(error)

    thread, interval = threading.Thread(target=fill), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        for _ in range(30):
            find(Kind)
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert bool(errors) == breaks or (breaks and sys.version_info >= (3, 14))  # which fills a list first
