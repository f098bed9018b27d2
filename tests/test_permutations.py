"""The 32 statistics, against enumeration, sympy and their definitions."""

from itertools import combinations, groupby, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sympy.combinatorics import Permutation

from worldreps.errors import InputError
from worldreps.permutations.statistics import RELATIONS, STATISTICS, complement, inverse, reverse, statistic
from worldreps.permutations.world import PERMUTATIONS, pools
from worldreps.symbolic._tables import implied

# For each statistic: its lowest value on S5, the counts from there up, and its value on 3142576.
EULER, STIRLING = (0, [1, 26, 66, 26, 1]), (1, [24, 50, 35, 10, 1])
KNOWN = {
    **{name: (*EULER, value) for name, value in dict(des=3, rec=2, exc=3, dfc=3).items()},
    **{name: (*STIRLING, value) for name, value in dict(lrmax=4, lrmin=2, rlmax=2, rlmin=4, cyc=3).items()},
    "pk": (0, [16, 88, 16], 2),
    "val": (0, [16, 88, 16], 2),
    "dasc": (0, [70, 41, 8, 1], 1),
    "ddes": (0, [70, 41, 8, 1], 0),
    "succ": (0, [53, 44, 18, 4, 1], 0),
    "adj": (0, [14, 40, 48, 16, 2], 1),
    "fix": (0, [44, 45, 20, 10, 0, 1], 1),
    "afix": (0, [44, 45, 20, 10, 0, 1], 0),
    "c2": (0, [75, 30, 15], 1),
    "c3": (0, [80, 40], 0),
    "ceven": (0, [45, 60, 15], 2),
    "codd": (1, [89, 0, 30, 0, 1], 1),
    "cmax": (1, [1, 25, 40, 30, 24], 4),
    "cmin": (1, [76, 20, 0, 0, 24], 1),
    "cnt": (0, [1, 84, 35], 2),
    "lis": (1, [1, 41, 61, 16, 1], 4),
    "lds": (1, [1, 41, 61, 16, 1], 2),
    "irun": (1, [1, 69, 41, 8, 1], 3),
    "drun": (1, [1, 69, 41, 8, 1], 2),
    "gdes": (0, [71, 32, 12, 4, 1], 0),
    "comp": (1, [71, 32, 12, 4, 1], 3),
    "maxd": (0, [1, 7, 23, 47, 42], 2),
    "d1": (0, [21, 36, 42, 12, 9], 4),
}
ANY = st.integers(2, 30).flatmap(lambda n: st.permutations(range(1, n + 1)))


def every(n):
    return np.array(list(permutations(range(1, n + 1))))


@pytest.mark.parametrize("name", STATISTICS)
def test_histogram_on_s5_and_one_example(name):
    lowest, counts, value = KNOWN[name]
    assert np.bincount(statistic(name, every(5))).tolist() == lowest * [0] + counts
    assert statistic(name, [3, 1, 4, 2, 5, 7, 6]) == value


@given(ANY)
def test_against_sympy(p):
    theirs = Permutation([value - 1 for value in p])
    cycles = [len(cycle) for cycle in theirs.full_cyclic_form]
    expected = dict(des=len(theirs.descents()), rec=len((~theirs).descents()), cyc=theirs.cycles)
    expected |= dict(fix=len(p) - len(theirs.support()), cnt=len(theirs.cyclic_form), irun=max(map(len, theirs.runs())))
    expected |= dict(c2=cycles.count(2), c3=cycles.count(3), cmax=max(cycles), cmin=min(cycles))
    expected |= dict(codd=sum(k % 2 for k in cycles), ceven=sum(1 - k % 2 for k in cycles))
    assert {name: statistic(name, p) for name in expected} == expected
    assert (inverse(np.array(p)) - 1).tolist() == (~theirs).array_form


@given(ANY)
def test_against_the_definitions(p):
    n, triples, places = len(p), list(zip(p, p[1:], p[2:])), list(enumerate(p, 1))
    expected = dict(
        pk=sum(a < b > c for a, b, c in triples),
        val=sum(a > b < c for a, b, c in triples),
        dasc=sum(a < b < c for a, b, c in triples),
        ddes=sum(a > b > c for a, b, c in triples),
        succ=sum(b == a + 1 for a, b in zip(p, p[1:])),
        adj=sum(abs(b - a) == 1 for a, b in zip(p, p[1:])),
        afix=sum(v == n + 1 - i for i, v in places),
        exc=sum(v > i for i, v in places),
        dfc=sum(v < i for i, v in places),
        lrmax=sum(v == max(p[:i]) for i, v in places),
        lrmin=sum(v == min(p[:i]) for i, v in places),
        rlmax=sum(v == max(p[i - 1 :]) for i, v in places),
        rlmin=sum(v == min(p[i - 1 :]) for i, v in places),
        drun=1 + max(sum(run) for _, run in groupby(a > b for a, b in zip(p, p[1:]))),
        gdes=sum(min(p[:k]) > max(p[k:]) for k in range(1, n)),
        comp=sum(max(p[:k]) == k for k in range(1, n + 1)),
        maxd=max(abs(v - i) for i, v in places),
        d1=sum(abs(v - i) == 1 for i, v in places),
    )
    assert {name: statistic(name, p) for name in expected} == expected


def test_longest_subsequences_against_trying_every_one():
    for p in every(6).tolist():
        parts = [part for k in range(1, 7) for part in combinations(p, k)]
        assert statistic("lis", p) == max(len(part) for part in parts if list(part) == sorted(part))
        assert statistic("lds", p) == max(len(part) for part in parts if list(part) == sorted(part)[::-1])


@pytest.mark.parametrize("n", range(2, 8))
def test_relations_and_identities_hold_on_every_permutation(n):
    p = every(n)
    s = {name: statistic(name, p) for name in STATISTICS}
    for left, right, correct, wrong, offset in RELATIONS:
        assert (statistic(right, correct(p)) == s[left] + offset).all()
        assert n < 4 or (statistic(right, wrong(p)) != s[left] + offset).any()
    swaps = dict(pk="val", exc="dfc", lrmax="rlmin", lrmin="rlmax")
    swaps |= {b: a for a, b in swaps.items()}
    assert all((statistic(name, complement(reverse(p))) == s[swaps.get(name, name)]).all() for name in s)
    assert (s["pk"] + s["val"] + s["dasc"] + s["ddes"] == n - 2).all() and (s["fix"] + s["exc"] + s["dfc"] == n).all()
    assert all(0 <= values.min() <= values.max() <= n for values in s.values())
    labels = np.array(list(s.values())).T
    assert n != 6 or np.linalg.matrix_rank(labels - labels.mean(0)) == 28


def test_the_targets_that_trained_labels_imply_are_found():
    config, (a, b) = PERMUTATIONS.recipes("laptop")[0], pools(0).values()
    leaks = [implied(PERMUTATIONS, config, a[:k]) & set(b) for k in (2, 4, 8, 16)]
    assert leaks == [set(), {"cnt"}, {"cnt", "dfc"}, {"cnt", "dfc", "ceven"}]


@pytest.mark.parametrize("bad", [[1, 1], [0, 1], [1.5, 2], [], 3, [[1, 2], [1, 2, 3]], "21", ["2", "1"], [1, None]])
def test_what_is_no_permutation_is_refused(bad):
    with pytest.raises(InputError, match="permutation"):
        statistic("des", bad)
