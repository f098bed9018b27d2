"""The seven rules against shapely and exact arithmetic. Points on a tiny grid make degenerate cases common."""

import itertools
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shapely import LinearRing, LineString, MultiPoint, Point, Polygon

from worldreps.data import Questions
from worldreps.task import TASKS

mpmath.mp.dps = 50
cramped = st.tuples(st.integers(-2, 2), st.integers(-2, 2))
spread = st.tuples(st.integers(-1800, 1800), st.integers(-900, 900))


def length(a, b):
    return mpmath.hypot(a[0] - b[0], a[1] - b[1])


def heading(a, b):
    return mpmath.degrees(mpmath.atan2(b[1] - a[1], b[0] - a[0]))


def distance(a, b):
    assert abs(length(a, b) - Point(a).distance(Point(b))) < 1e-9
    return int(mpmath.nint(length(a, b)))


def area(*corners):
    return round(Fraction(Polygon(corners).area))  # halves are exact in binary, and round() takes them to even


def angle(a, middle, c):
    turn = abs(heading(middle, a) - heading(middle, c))
    return 0 if middle in (a, c) else int(mpmath.nint(min(turn, 360 - turn)))


def compass(a, b):
    return "N" if a == b else "E NE N NW W SW S SE".split()[int(mpmath.nint(heading(a, b) / 45)) % 8]  # noqa: SIM905


def inside(q, *corners):
    hull = MultiPoint(corners).convex_hull
    return str(hull.area > 0 and hull.covers(Point(q))).upper()


def perimeter(*points):
    if len(points) == 2:
        return distance(*points)
    total = sum(length(a, b) for a, b in zip(points, points[1:] + points[:1]))
    assert abs(total - LinearRing(points + points[:1]).length) < 1e-9
    return int(mpmath.nint(total))


def crossing(a, b, c, d):
    return str(a != b and c != d and LineString([a, b]).crosses(LineString([c, d]))).upper()


ORACLES = {f.__name__: f for f in (distance, area, angle, compass, inside, perimeter, crossing)}
SHAPES = [(name, size) for name, task in TASKS.items() for size in task.sizes]


def agree(name, questions):
    task = TASKS[name]
    ours = [task.spell(answer) for answer in task.rule(np.array(questions))]
    assert ours == [str(ORACLES[name](*points)) for points in questions]


@pytest.mark.parametrize(("name", "size"), SHAPES)
@given(data=st.data())
def test_rule_agrees_with_its_oracle(name, size, data):
    question = st.one_of(st.tuples(*[cramped] * size), st.tuples(*[spread] * size))
    agree(name, data.draw(st.lists(question, min_size=1, max_size=3)))


@pytest.mark.parametrize(("name", "size"), [shape for shape in SHAPES if shape[1] <= 4])
def test_every_question_on_a_small_grid(name, size):
    grid = list(itertools.product(range(3), repeat=2))
    agree(name, list(itertools.product(grid[:2], *[grid] * (size - 1))))


def test_near_ties():
    agree(
        "compass",
        [((0, 0), (x * s, y * t)) for x, y in [(985, 408), (2378, 985), (408, 985)] for s in (1, -1) for t in (1, -1)],
    )
    agree("distance", [((0, 0), (n * n, n)) for n in range(60)] + [((0, 0), (n * n - 1, n)) for n in range(60)])


def test_the_text_is_the_papers():
    assert [task.question("abcdef"[: task.sizes[0]]) for task in TASKS.values()] == [
        "dist(a,b)=",
        "triarea(a,b,c)=",
        "angle(a,b,c)=",
        "compass(a,b)=",
        "inside(a;b,c,d)=",
        "perimeter(a,b)=",
        "cross(a,b;c,d)=",
    ]


@pytest.mark.parametrize("reply", ["", " ", "12…", "1.5", "-3", "c_12", "²", "٣", "1_0", "TRUE…", "nan"])
def test_a_reply_that_does_not_parse_scores_the_worst(reply):
    scores = [task.score([reply], [1]) for task in TASKS.values()]
    assert scores == [4025, 3_240_000, 180, 0, 0, 20_000, 0]


def test_scores_and_guesses():
    assert TASKS["angle"].score(["010", "30"], [12, 20]) == 6
    assert TASKS["compass"].score(["N", "NE", "E", "E"], [0, 0, 2, 2]) == 0.75
    for task, answers, guess in ("angle", [1, 2, 170], "2"), ("compass", [0, 6, 6, 7], "W"), ("compass", [7, 2], "E"):
        assert Questions(None, TASKS[task], None, np.array(answers)).guess() == guess
