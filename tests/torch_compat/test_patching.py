import copy
import os
import pickle
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor.torch_compat.patching import Patches


class Base:
    flag = None

    def greet(self):
        return ""

    @classmethod
    def make(cls):
        return ""


class Trainer(Base):
    pass


def adding(letter):
    return lambda original, *args: original(*args) + letter


def targets():
    """Each kind of owner, the name to patch, and a call of it."""
    module = types.ModuleType("library")
    trainer = Trainer()
    kind = type("Kind", (Base,), {})
    module.greet = lambda: ""
    return [
        (module, "greet", lambda: module.greet()),
        (trainer, "greet", lambda: trainer.greet()),
        (kind, "greet", lambda: kind().greet()),
        (kind, "make", lambda: kind.make()),
    ]


@given(st.lists(st.sampled_from("abcd"), max_size=12), st.integers(0, 3))
def test_patches_open_and_close_in_any_order(toggles, target):
    owner, name, call = targets()[target]
    before = dict(vars(owner))
    active = {}
    for letter in toggles:
        if letter in active:
            active.pop(letter).remove()
        else:
            active[letter] = Patches()
            active[letter].around(owner, name, adding(letter))
        assert call() == "".join(active)
    for patches in active.values():
        patches.remove()
    assert dict(vars(owner)) == before


def test_another_librarys_patch_on_top_stays_and_gets_the_original():
    owner, name, call = targets()[0]
    with Patches() as patches:
        patches.around(owner, name, adding("ours"))
        ours = owner.greet
        owner.greet = lambda: ours() + "theirs"
    assert call() == "theirs"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_unpatched_and_works_on_itself(duplicate):
    trainer = Trainer()
    with Patches() as first, Patches() as second:
        first.around(trainer, "greet", adding("a"))
        second.around(trainer, "greet", adding("b"))
        twin = duplicate(trainer)
        assert (trainer.greet(), twin.greet()) == ("ab", "") and twin.greet.__self__ is twin


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_listeners_on_an_attribute_leave_its_value(order):
    heard = []
    both = [Patches(), Patches()]
    for number, patches in enumerate(both):
        patches.on_read(Base, "flag", lambda _, number=number: heard.append(number))
    assert Trainer().flag is None and Trainer.flag is None and sorted(heard) == [0, 1]
    for number in order:
        both[number].remove()
    assert vars(Base)["flag"] is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_is_unpatched():
    owner, name, call = targets()[0]
    with Patches() as patches:
        patches.around(owner, name, adding("a"))
        if (child := os.fork()) == 0:
            os._exit(len(call()))
        assert os.waitpid(child, 0)[1] == 0 and call() == "a"
