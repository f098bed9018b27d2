"""Patching and steering, against asking the model outright and against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from worldreps.data import draw
from worldreps.errors import InputError
from worldreps.intervention import add_vectors, answers_if_moved, map_directions, patch, steer
from worldreps.pretrained import load
from worldreps.pretraining import ask
from worldreps.task import TASKS


@pytest.mark.parametrize("task", ["inside", "perimeter"])
def test_patching_a_citys_own_token_is_asking_about_the_other_city(task):
    """`demo` has a token a city. Both tasks mix sizes, so each edit must find its own question."""
    run = load("demo")
    questions, donors = draw(run.world, TASKS[task], 40), np.arange(40)
    other = replace(questions, cities=np.column_stack([donors, questions.cities[:, 1:]]))
    given = run.model(), run.tokenizer
    assert patch(*given, questions, donors, layer=0) == ask(*given, other) != ask(*given, questions)
    assert patch(*given, questions, donors, layer=-1) == ask(*given, questions)  # nothing reads the last layer there
    moved = answers_if_moved(questions, run.world.xy[donors] - run.world.xy[questions.cities[:, 0]])
    for rows, cities in other.by_size():
        assert np.array_equal(moved[rows], TASKS[task].rule(run.world.xy[cities]))


def test_steering_the_shipped_model_turns_its_compass():
    run = load("laptop")
    questions = draw(run.world, TASKS["compass"], 100)
    west, east = (steer(run.model(), run.tokenizer, questions, [shift, 0], 2) for shift in (-1500, 1500))
    assert sum("E" in reply for reply in west) > 70 > 30 > sum("E" in reply for reply in east)


def test_directions_are_a_regression_of_features_on_places():
    rng = np.random.default_rng(0)
    places, features = 1e3 * rng.normal(size=(50, 2)) + 1e6, rng.normal(size=(50, 7))
    assert np.allclose(map_directions(features, places), LinearRegression().fit(places, features).coef_.T, atol=1e-12)


def test_impossible_edits_are_refused(smoke_run):
    given = smoke_run.model(), smoke_run.tokenizer, draw(smoke_run.world, TASKS["angle"], 2)
    for attempt, cause in [
        (lambda: patch(*given, [0, -1], 1), "rows of the world"),
        (lambda: patch(*given, [0, 0.5], 1), "rows of the world"),
        (lambda: steer(*given, [np.nan, 0], 1), "shifts must be"),
        (lambda: add_vectors(*given, np.zeros((2, 64)), 3), "no layer 3"),
        (lambda: map_directions(np.eye(3), [[0, 0], [1, 1], [2, 2]]), "on one line"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()
