import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from worldreps.data import all_pairs, cross_regional, draw, held_out, must_include, regional, scramble, uniform
from worldreps.errors import InputError
from worldreps.task import TASKS
from worldreps.world import Plane, add_atlantis, real_world

STRATEGIES = [uniform, regional, cross_regional, must_include("China")]


def sets(questions):
    return {frozenset(re.findall(r"c_\d+", line)) for line in questions.lines()}


def test_scramble_is_splitmix64():
    assert scramble(np.array([0]))[0] == 0xE220A8397B1DCDAF  # the reference generator's first output from seed 0


@given(st.lists(st.integers(0, 9999), min_size=2, max_size=6, unique=True), st.randoms())
def test_the_split_ignores_order(ids, random):
    assert held_out(np.array([ids])) == held_out(np.array([random.sample(ids, len(ids))]))


def test_no_test_question_is_trained_on_through_any_task():
    world = real_world(16)  # so small that a leak could not hide
    train, test = (set().union(*(sets(draw(world, t, 3000, 1, s)) for t in TASKS.values())) for s in ("train", "test"))
    assert not train & test
    assert sum(len(cities) == 2 for cities in train | test) == 16 * 15 // 2


def test_the_split_is_the_same_in_a_subset_and_with_atlantis(world):
    test = sets(all_pairs(world, TASKS["distance"], "test"))
    assert sets(all_pairs(world.subset(np.arange(50, 100)), TASKS["compass"], "test")) < test
    assert not sets(draw(add_atlantis(world), TASKS["perimeter"], 5000)) & test


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_each_line_carries_the_answer_of_its_own_cities(world, task, strategy):
    """The authors once reshuffled labels after balancing."""
    place = {world.label(i): xy for i, xy in enumerate(world.xy)}
    for line in draw(world, task, 60, strategy=strategy).lines():
        cities = re.findall(r"c_\d{4}", line)
        assert len(set(cities)) == len(cities) and len(cities) in task.sizes
        assert line.split("=")[1] == task.spell(task.rule(np.array([[place[city] for city in cities]]))[0])


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("name", ["inside", "crossing"])
def test_neither_size_nor_order_gives_the_label_away(world, name, split):
    questions = draw(world, TASKS[name], 1200, split=split)
    assert [questions.answers[rows].mean() for rows, _ in questions.by_size()] == [0.5] * len(TASKS[name].sizes)
    assert abs(questions.answers[:600].mean() - 0.5) < 0.06


def test_single_draws_are_balanced_too(world):
    assert 0.35 < np.mean([draw(world, TASKS["inside"], 1, seed).answers[0] for seed in range(100)]) < 0.65


@pytest.mark.parametrize("name", ["distance", "angle", "crossing"])
def test_atlantis_takes_every_position(world, name):
    """The authors once put it always in the same one."""
    flooded = add_atlantis(world)
    new = flooded.regions[draw(flooded, TASKS[name], 3000, strategy=must_include("Atlantis")).cities] == "Atlantis"
    assert (new.sum(1) == 1).all() and stats.chisquare(new.sum(0)).pvalue > 0.001


def test_strategies(world):
    def regions(strategy):
        return [len(set(row)) for row in world.regions[draw(world, TASKS["angle"], 300, strategy=strategy).cities]]

    assert set(regions(regional)) == {1} and set(regions(cross_regional)) == {3}
    counts = np.bincount(draw(world, TASKS["angle"], 20_000, split="any").cities.ravel())
    assert len(counts) == 200 and stats.chisquare(counts).pvalue > 0.001
    assert len(set(all_pairs(world, TASKS["distance"], "any").lines())) == 200 * 199


def test_impossible_questions_are_refused_instead_of_sought_for_ever(world):
    line = Plane(world.cities.assign(y=world.cities.x))
    with pytest.raises(InputError, match="no crossing question about 4 of them with the answer TRUE"):
        draw(line, TASKS["crossing"], 10)
    with pytest.raises(InputError, match="no distance question"):
        draw(world.within("China"), TASKS["distance"], 10, strategy=cross_regional)
    with pytest.raises(InputError, match="Unknown region 'Atlantis'"):
        draw(world, TASKS["distance"], 10, strategy=must_include("Atlantis"))
    with pytest.raises(InputError, match="does not ask about pairs"):
        all_pairs(world, TASKS["angle"])
