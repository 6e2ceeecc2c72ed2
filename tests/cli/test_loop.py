"""Rounds of labelling and review in any order, and kills at any moment."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from la_jax.labelling.job import LateModel, label
from la_jax.runs.journal import Journal
from tests.cli.owners import OWNERS, forget_hidden_files, paint
from tests.cli.scripted import listing


def run(locator, owner, folders, **settings):
    place = {owner.flags[0][2:].replace("-", "_"): owner.flags[1]}
    model = LateModel("scripted", [], lambda: locator)
    return label(model, folders, classes=["cat", "dog"], **place, **settings)


@pytest.mark.parametrize("format", OWNERS)
def test_no_work_of_the_owner_is_ever_lost(format, locator, tmp_path):
    owner = OWNERS[format]()
    some = precondition(lambda self: self.held)

    class Loop(RuleBasedStateMachine):
        @initialize()
        def begin(self):
            os.chdir(tempfile.mkdtemp(dir=tmp_path))
            self.inputs, self.held, self.corrected, self.removed = {}, {}, set(), set()
            self.add("mon"), self.add("mon"), self.add("tue")
            self.label(["mon"], 0)

        @rule(day=st.sampled_from(["mon", "tue"]))
        def add(self, day):
            paint(f"{day}/{99 - list(self.inputs.values()).count(day)}.png", len(self.inputs) + 1)
            self.inputs[len(self.inputs) + 1] = day

        @rule(
            days=st.sampled_from([["mon"], ["tue"], ["tue", "mon"]]),
            min_score=st.sampled_from([0, 0.9]),
        )
        def label(self, days, min_score):
            run(locator, owner, days, min_score=min_score)
            now, asked = owner.state(), {n for n, day in self.inputs.items() if day in days}
            assert now.keys() == self.held.keys() | (asked - self.removed)
            for number, before in self.held.items():
                assert now[number].place == before.place
                assert now[number] == before or number in asked - self.corrected
            for number in asked - self.corrected - self.removed:
                has_boxes = any(word in now[number].labels for word in ("dog", "1 0.3"))
                assert has_boxes == (min_score == 0)
            self.held = now

        @some
        @rule(data=st.data(), act=st.sampled_from(["correct", "remove", "move"]))
        def review(self, data, act):
            getattr(owner, act)(number := data.draw(st.sampled_from(sorted(self.held))))
            {"correct": self.corrected, "remove": self.removed, "move": set()}[act].add(number)
            self.held = owner.state()

        @rule()
        def move_to_another_machine(self):
            forget_hidden_files()
            os.chdir(shutil.copytree(".", tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True))

        @invariant()
        def nothing_is_backed_up(self):
            assert not [name for name in listing(".") if ".bak" in name]

    with contextlib.redirect_stderr(io.StringIO()):
        run_state_machine_as_test(Loop, settings=settings(max_examples=10, stateful_step_count=14))


@pytest.mark.parametrize("format", OWNERS)
def test_a_kill_at_any_moment_loses_nothing(format, locator, tmp_path, monkeypatch):
    """Every change is a move or an appended line. A copy before each is what a kill leaves."""
    owner = OWNERS[format]()
    shutil.rmtree("photos"), Path("work").mkdir(), monkeypatch.chdir("work")
    for number in range(1, 5):
        paint(f"mon/{number}.png", number)
    (
        run(locator, owner, "mon"),
        owner.correct(1),
        owner.remove(2),
        paint("mon/0.png", 5),
        paint("mon/6.png", 6),
    )
    corrected, numbers, moments = owner.state()[1], itertools.count(), []

    def after_a_copy(function):
        def wrapped(*arguments):
            moments.append(shutil.copytree(".", tmp_path / f"moment{next(numbers)}"))
            return function(*arguments)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", after_a_copy(os.replace))
        patch.setattr(Journal, "append", after_a_copy(Journal.append))
        run(locator, owner, "mon", nms=0.5, class_agnostic=True)
    expected, files = owner.state(), listing(".")
    assert len(moments) > 5 and expected[1] == corrected and sorted(expected) == [1, 3, 4, 5, 6]
    for moment in moments:
        monkeypatch.chdir(moment)
        assert owner.state()[1] == corrected
        run(locator, owner, "mon", nms=0.5, class_agnostic=True)
        assert (owner.state(), listing(".")) == (expected, files)
        assert run(locator, owner, "mon").datasets[Path(owner.path)]["redone"] == 4
