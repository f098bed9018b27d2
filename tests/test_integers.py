"""The integer tasks' answers and strata, and the probe targets."""

from collections import Counter

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from sympy.ntheory import count_digits, digits, is_palindromic

from worldreps.integers.tasks import HELD_OUT, TRAINED, IntegerConfig
from worldreps.integers.world import INTEGERS, PROPERTIES


def decimal(a):
    return digits(a)[1:]


ORACLES = {
    "digit-sum": lambda a: sum(decimal(a)),
    "gcd": sympy.igcd,
    "multiply": sympy.Mul,
    "greater": lambda a, b: int(sympy.sign(a - b) == 1),
    "list-sum": sympy.Add,
    "modulo": sympy.Mod,
    "add": sympy.Add,
    "successor": lambda a: sympy.Add(a, 1),
    "subtract": lambda a, b: sympy.Add(a, -b),
    "divide": lambda a, b: sympy.floor(sympy.Rational(a, b)),
    "digits": lambda a: len(decimal(a)),
    "reverse": lambda a: sum(digit * 10**place for place, digit in enumerate(decimal(a))),
    "occurrences": lambda a, digit: count_digits(a)[digit],
    "parity": lambda a: int(sympy.Integer(a).is_odd),
    "divisible": lambda a, b: int(sympy.Rational(a, b).is_integer),
    "factorial": sympy.factorial,
    "predecessor": lambda a: sympy.Add(a, -1),
    "lcm": sympy.ilcm,
    "modular-add": lambda a, b, m: sympy.Mod(a + b, m),
}


def examples(name, size, count=2000):
    drawn = INTEGERS.tasks[name](np.random.default_rng(0), size, count, IntegerConfig())
    return [(subject + operands, answer) for subject, operands, answer in drawn]


@pytest.mark.parametrize("name", INTEGERS.tasks)
def test_answers_are_exact_and_operands_have_the_size_asked_for(name):
    for size in 1, 2, 5, 10, 18:
        for operands, answer in examples(name, size, 30):
            assert list(answer) == (np.sort(operands).tolist() if name == "sort" else [ORACLES[name](*operands)])
            sized = operands[:1] if name in ("occurrences", "divisible") else operands
            assert min(answer) >= 0 and (name == "factorial" or {len(str(x)) for x in sized} == {size})


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("greater", lambda a, b: np.sign(a - b), 2),
        ("subtract", lambda a, b: sum(decimal(a)) - sum(decimal(b)) == sum(decimal(a - b)), 2),
        ("divide", lambda a, b: "0" if a < b else "1" if a == b else a // b > 1 and (a % b == 0,), 4),
        ("reverse", lambda a: a % 10 == 0, 2),
        ("occurrences", lambda a, digit: min(decimal(a).count(digit), 2), 3),
        ("parity", lambda a: a % 2, 2),
        ("divisible", lambda a, b: a % b == 0 if 2 <= b <= 9 else None, 2),
        ("factorial", lambda a: np.searchsorted([20, 50, 100], a), 3),
        ("list-sum", lambda *numbers: len(numbers), 7),
    ],
)
@pytest.mark.parametrize("size", [2, 5])
def test_strata_are_equally_likely(name, kind, count, size):
    shares = np.array([*Counter(kind(*operands) for operands, _ in examples(name, size)).values()]) / 2000
    assert len(shares) == count and np.allclose(shares, 1 / count, atol=0.04)


def test_there_are_sixteen_tasks_with_successor_eighth_and_four_more():
    assert len(TRAINED) == 16 and list(TRAINED)[7] == "successor" and len(HELD_OUT) == 4
    assert {operands[0] for operands, _ in examples("factorial", 1)} == set(range(101))


@given(st.integers(1, 10**6) | st.integers(1, 999).map(lambda a: 100 * a - a % 2))
def test_the_probe_targets(a):
    d, root = decimal(a), a
    while root > 9:
        root = sum(decimal(root))
    expected = [max(d), min(d), d[0], d[-1], root, sum(x * (-1) ** i for i, x in enumerate(d[::-1])) % 11]
    expected += [sum(d) % 3, a - 7 * (a // 7), len(set(d)), sympy.multiplicity(10, a), sympy.multiplicity(10, a + 1)]
    divisors = {k for i in range(1, 1001) if a % i == 0 for k in (i, a // i)}
    expected += [sum(digits(a, 2)[1:]), sympy.multiplicity(2, a), is_palindromic(a), len(divisors) == 2, len(divisors)]
    assert [measure(a) for measure in PROPERTIES.values()] == expected
