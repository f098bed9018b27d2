import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import lstsq, svd
from scipy.stats import chi2
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_predict

from worldreps.analysis import (
    MEASURES,
    _probes,
    answer_gradients,
    bootstrap_interval,
    breadth,
    cka,
    effective_rank,
    intrinsic_dimension,
    outside_subspace,
    pca,
    permutation_null,
    probe,
    probe_sites,
    probe_view,
    representations,
    streams,
)
from worldreps.boolean.world import matching
from worldreps.errors import InputError
from worldreps.evidence import analysis as evidence
from worldreps.evidence.theory import r_squared
from worldreps.intervention import map_directions
from worldreps.model import Architecture, Decoder


def linear(seed=0, n=120, d=8, noise=0.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, x @ rng.normal(size=(d, 2)) + noise * rng.normal(size=(n, 2))


def test_the_probe_agrees_with_least_squares_where_no_penalty_is_needed():
    x, y = linear(n=2000)
    found = probe(x, y)
    expected = cross_val_predict(LinearRegression(), x, y, cv=KFold(5, shuffle=True, random_state=0))
    assert np.allclose(found.predictions, expected, atol=0.02)
    assert found.r2 == pytest.approx(np.mean(1 - ((y - expected) ** 2).mean(0) / y.var(0)), abs=1e-4)
    assert found.error == pytest.approx(np.linalg.norm(y - expected, axis=1).mean(), rel=1e-3)
    assert np.allclose(found.weights, lstsq(x - x.mean(0), y - y.mean(0))[0], atol=0.01)


def penalties_for(x):
    return len(x) * x.var(0).mean() * np.logspace(-7, 3, 11)


@settings(max_examples=40)
@given(
    n=st.integers(10, 80),
    d=st.integers(1, 100),
    noise=st.sampled_from([0.001, 0.5, 20]),
    decades=st.integers(0, 6),
    seed=st.integers(0, 10**6),
)
def test_the_probe_is_scikit_learns_ridge_for_tall_wide_and_lopsided_features(n, d, noise, decades, seed):
    """The errors are scikit-learn's, and their degrees of freedom come from the whole hat matrix."""
    x, y = linear(seed, n, d, noise)
    x = np.column_stack([x * np.logspace(0, -decades, d), x[:, 0]])  # the last repeats the first
    penalties, centred, freedom = penalties_for(x), x - x.mean(0), []
    for penalty in penalties:
        rest = (np.eye(n) - 1 / n) @ np.linalg.inv(centred @ centred.T / penalty + np.eye(n)) @ (np.eye(n) - 1 / n)
        freedom.append(min(np.square(rest).sum() ** 2 / np.square(rest @ rest).sum(), 20))
    errors = RidgeCV(penalties, gcv_mode="svd", store_cv_results=True).fit(x, y).cv_results_.sum(0)
    expected = Ridge(penalties[(errors * freedom / chi2.ppf(0.01, freedom)).argmin(1)], solver="svd").fit(x, y)
    found = probe(x, y)
    assert np.allclose(found.weights, expected.coef_.T, rtol=0, atol=1e-5 * np.abs(expected.coef_).max())
    assert np.allclose(found.predict(x), expected.predict(x), atol=1e-5)


@pytest.mark.parametrize(("n", "d"), [(60, 3), (100, 40), (200, 96), (100, 400)])
@pytest.mark.parametrize("noise", [0.01, 3, 100])
def test_away_from_square_shapes_it_is_cross_validated_ridge_cv(n, d, noise):
    (x, y), expected = linear(n, n, d, noise), np.empty((n, 2))
    for fit, held in KFold(5, shuffle=True, random_state=0).split(x):
        expected[held] = RidgeCV(penalties_for(x[fit]), alpha_per_target=True).fit(x[fit], y[fit]).predict(x[held])
    found = probe(x, y)
    assert np.allclose(found.predictions, expected, atol=1e-4)
    assert np.allclose(found.r2_by_column, r2_score(y, expected, multioutput="raw_values"), atol=1e-5)


@pytest.mark.parametrize(
    ("n", "d"), [(50, 5), (50, 38), (50, 39), (50, 50), (100, 78), (100, 79), (100, 81), (100, 300)]
)
@pytest.mark.parametrize("kind", ["plain", "repeated", "grouped"])
def test_noise_scores_about_zero(n, d, kind):
    """Guessing the fitting rows' mean scores about -2.5 / n, and one column's luck is a few times that."""
    x, y = np.split(np.random.default_rng(d).normal(size=(n, d + 30)), [d], axis=1)
    rows = np.arange(n).repeat(3 if kind == "repeated" else 1)
    found = probe(x[rows], y[rows], groups=rows // 2 if kind == "grouped" else None)
    assert -7 / n < found.r2 < 0 and np.abs(found.r2_by_column).max() < 25 / n


def test_a_target_scores_the_same_beside_any_other():
    rng = np.random.default_rng(0)
    family, age = np.eye(4)[rng.integers(4, size=100)], rng.normal(size=100)
    x = np.column_stack([family, 0.05 * age]) @ rng.normal(size=(5, 70)) + 0.2 * rng.normal(size=(100, 70))
    together = probe(x, np.column_stack([1900 + 50 * age, family]))
    assert together.r2_by_column == pytest.approx([probe(x, age).r2, *probe(x, family).r2_by_column])
    assert together.r2 == pytest.approx(together.r2_by_column.mean()) and together.r2_by_column[1:].min() > 0.95


@pytest.mark.parametrize("grouped", [False, True])
def test_repeating_every_row_changes_nothing_much_even_with_rounding(grouped):
    (x, y), rows = linear(n=100, d=70, noise=4), np.tile(np.arange(100), 3)
    rounded = x[rows] * (1 + 1e-7 * np.random.default_rng(1).normal(size=(300, 70)))
    found = probe(rounded, y[rows], groups=rows if grouped else None)
    assert found.r2 == pytest.approx(probe(x, y).r2, abs=0.1) and found.r2 > 0.4


def test_left_out_errors_are_those_of_refitting_without_each_set_of_copies():
    (x, y), copies = linear(n=12, d=5), np.repeat(np.arange(12), [1, 2, 4] * 4)
    x, y = x[copies] - x[copies].mean(0), y[copies] - y[copies].mean(0)
    refitted = cross_val_predict(Ridge(0.7), x, y, groups=copies, cv=GroupKFold(12))
    assert _probes.Ridge(x, y).left_out_errors(0.7, copies) == pytest.approx(np.square(y - refitted).sum(0))


def test_with_groups_the_penalty_is_that_of_scikit_learns_grouped_search():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(15), np.arange(5, 20))
    x = rng.normal(size=(15, 20))[groups] + 0.1 * rng.normal(size=(180, 20))
    y = x[:, 0] + rng.normal(size=15)[groups]
    summed = make_scorer(lambda true, said: -np.square(true - said).sum())
    search = GridSearchCV(Ridge(), {"alpha": penalties_for(x)}, scoring=summed, cv=GroupKFold(5))
    assert np.allclose(probe(x, y, groups=groups).weights[:, 0], search.fit(x, y, groups=groups).best_estimator_.coef_)


def test_copies_stay_together_across_groups():
    x, y = np.random.default_rng(0).normal(size=(2, 60, 60))
    rows = np.tile(np.arange(60), 2)
    assert probe(x[rows], y[rows], groups=np.arange(120)).r2 < 0.02
    (x, y), groups = linear(n=100), np.arange(100) // 20
    x[::20], y[::20] = x[0], y[0]  # one row is in every group, as a common last token of a name is
    assert probe(x, y, groups=groups).r2 > 0.9
    with pytest.raises(InputError, match="in every group"):
        probe(x[np.arange(100) % 10], y, groups=groups)
    assert probe_sites(x[np.arange(100) % 10, None], y, groups).r2_new_groups.isna().all()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_category_is_read_as_scikit_learn_reads_it(classes):
    """The middle class of three in a row is one that least squares would never predict."""
    x, y = linear(n=240, d=4)
    labels = np.array(["old", "middle", "young"])[np.argsort(np.argsort(y[:, 0])) * classes // 240]
    theirs = cross_val_predict(LogisticRegression(), x, labels, cv=KFold(5, shuffle=True, random_state=0))
    found = probe(x, pd.Series(labels))
    assert (found.predictions == theirs).mean() > 0.95 and found.accuracy == (found.predictions == labels).mean() > 0.75
    assert found.majority == pytest.approx(1 / classes) and (found.predict(x) == labels).mean() > 0.75


def test_a_category_is_not_read_from_repeated_noise_or_from_a_class_of_one():
    rng, rows = np.random.default_rng(0), np.arange(60).repeat(3)
    labels = np.array(["rare", *rng.choice(["a", "b"], 59, p=[0.7, 0.3])])
    found = probe(rng.normal(size=(60, 48))[rows], labels[rows])
    assert abs(found.accuracy - found.majority) < 0.12


def test_what_a_probe_cannot_split_or_read_is_refused():
    x, y = linear(n=20)
    for call, cause in [
        (lambda: probe(x, y, groups=[None, *range(19)]), "groups has no label for row 0"),
        (lambda: probe(x, y, groups=[*"abcdefghijklmnopqrs", np.nan]), "groups has no label for row 19"),
        (lambda: probe(x, y, groups=3), "one label for each row"),
        (lambda: probe(x, ["a", "b", None, "a"] * 5), "targets has no label for row 2"),
        (lambda: probe(x, ["a"] * 20), "1 distinct labels"),
        (lambda: probe(x[np.arange(20) % 4], y), "five distinct rows"),
        (lambda: probe(x, y).predict(y), "rows of 8 features"),
        (lambda: cka(x, ["a", "b"] * 10), "of numbers"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_a_cached_activation_is_a_row_for_each_prompt():
    tokens = torch.randint(20, (40, 3), generator=torch.Generator().manual_seed(0))
    cache, y = Decoder(Architecture(20, 2, 8, 2, 8)).run_with_cache(tokens)[1], tokens[:, :2].numpy()
    measures = [*MEASURES.values(), breadth, map_directions, lambda x, y: probe_view(x, probe(x, y))]
    measures += [lambda x, y, f=f: f(x) for f in (pca, effective_rank, intrinsic_dimension)]
    for site, measure in product(["resid.2", "heads.1"], [*measures, lambda x, y: probe(x, y).predict(x)]):
        assert np.allclose(measure(cache[site], y), measure(cache[site].detach().numpy().reshape(40, -1), y))
    assert probe_sites(cache["resid.2"], y).r2[2] == probe(cache["resid.2"][:, 2], y).r2
    assert probe_sites(cache["v.2"], y).set_index(["head", "position"]).r2[1, 2] == probe(cache["v.2"][:, 1, 2], y).r2


def test_a_network_needs_only_its_sites():
    class Plain(torch.nn.Module):
        sites = "resid.0", "resid.1"

        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)

        def forward(self, tokens, edits):
            x = edits.get("resid.0", torch.clone)(self.first(tokens))
            return edits.get("resid.1", torch.clone)(self.second(x))

    model, prompts = Plain(), np.arange(1, 7).reshape(2, 3)
    assert np.array_equal(representations(model, prompts, 0, [1]), model.first.weight.detach()[[2, 5]])
    assert streams(model, prompts).shape == (2, 2, 2, 9)
    assert answer_gradients(model, prompts, prompts[:, :1])[:, :, -1].any(-1).all()


def test_a_rows_own_target_never_reaches_its_prediction():
    x, y = linear(d=200)
    moved = y.copy()
    moved[7] += 1000
    assert np.array_equal(probe(x, y).predictions[7], probe(x, moved).predictions[7])


def test_the_probe_cannot_memorise():
    rng = np.random.default_rng(0)
    assert probe(rng.normal(size=(200, 500)), rng.normal(size=(200, 2))).r2 < 0.05


@settings(max_examples=15)
@given(power=st.integers(-150, 150), offset=st.floats(-1e6, 1e6), seed=st.integers(0, 99))
def test_scale_and_offset_do_not_matter(power, offset, seed):
    x, y = linear(seed)
    far = (x + offset) * 10.0**power
    assert probe(far, y).r2 == pytest.approx(probe(x, y).r2, abs=1e-6)
    assert probe(x, (y + offset) * 10.0**power).r2 == pytest.approx(probe(x, y).r2, abs=1e-6)
    for debiased in (False, True):
        assert cka(far, y, debiased) == pytest.approx(cka(x, y, debiased), abs=1e-6)


def test_one_target_and_a_constant_feature():
    x, y = linear(noise=0)
    assert probe(np.column_stack([x, np.full(len(x), 1e20)]), y[:, 0]).r2 > 0.999


@given(n=st.integers(5, 30), d=st.integers(2, 40), seed=st.integers(0, 10**6))
def test_cka_equals_its_definition_on_gram_matrices(n, d, seed):
    x, y = linear(seed, n, d)
    h = np.eye(n) - 1 / n

    def biased(k, m):
        return np.trace(k @ h @ m @ h)

    def unbiased(k, m):
        k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    k, m = x @ x.T, y @ y.T
    for debiased, hsic in [(False, biased), (True, unbiased)]:
        assert cka(x, y, debiased) == pytest.approx(hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m)), abs=1e-8)


@pytest.mark.parametrize("measure", [probe, cka])
def test_input_with_no_answer_is_refused(measure):
    x, y = linear()
    for a, b, message in [
        (np.full_like(x, 0.1), y, "constant"),
        (x, np.ones_like(y), "constant"),
        (x[:2], y[:2], "at least"),
        (x[1:], y, "same items"),
        (np.where(x > 2, np.nan, x), y, "NaN"),
        (x[..., None], y, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure(a, b)


def test_debiased_cka_of_equidistant_rows_is_undefined():
    with pytest.raises(ValueError, match="undefined"):
        cka(np.eye(10), linear(n=10)[0], debiased=True)


def test_pca_equals_the_svd_and_has_scikit_learns_signs():
    x = linear()[0] * np.arange(1, 9) + 100
    u, s, _ = svd(x - x.mean(0), full_matrices=False)
    assert np.allclose(np.abs(pca(x)), np.abs(u * s)[:, :3])
    assert np.allclose(pca(x), PCA(3, svd_solver="full").fit_transform(x))


def test_the_probe_view_removes_the_whole_plane_of_two_oblique_directions():
    x = np.random.default_rng(0).normal(size=(500, 3)) * [50, 50, 1]
    y = np.column_stack([x[:, 0], x[:, 0] + 0.2 * x[:, 1]])
    view = probe_view(x, probe(x, y))
    assert np.allclose(view[:, :2], y, atol=0.05) and abs(np.corrcoef(view[:, 2], x[:, 2])[0, 1]) > 0.999


def test_worlds_tasks_and_measures_need_no_torch_or_scikit_learn():
    code = "import sys, worldreps.world, worldreps.task, worldreps.analysis as a; a.probe(range(20), range(20)); "
    code += "sys.exit('torch' in sys.modules or 'sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_measure_takes_tensors_that_need_grad(dtype):
    tokens = torch.randint(20, (60, 4), generator=torch.Generator().manual_seed(0))
    cache = Decoder(Architecture(20, 2, 8, 2, 8)).to(dtype).run_with_cache(tokens)[1]
    x, y = cache["resid.2"][:, -1], cache["resid.1"][:, -1, :2]
    assert x.requires_grad
    measures = [
        *MEASURES.values(),
        lambda x, y: probe(x, y).predict(x),
        lambda x, y: probe(list(x), y, groups=(y[:, 0] * 20).round()).r2,
        lambda x, y: probe_view(x, probe(x, y)),
        lambda x, y: pca(x),
        lambda x, y: permutation_null(x, y, repeats=2).shuffled,
        lambda x, y: bootstrap_interval(x, y, repeats=2),
        lambda x, y: probe_sites(x[None, :, None], y).r2,
        lambda x, y: intrinsic_dimension(x),
        lambda x, y: outside_subspace(x[:40], x[40:]),
        lambda x, y: evidence.selectivity(x, y),
        lambda x, y: r_squared(x[:, :2], y),
        lambda x, y: matching(x[:, :2], y),
        map_directions,
    ]
    for measure in measures:
        assert np.allclose(measure(x, y), measure(*(each.detach().float().numpy() for each in (x, y))))


@given(st.integers(0, 2**32 - 1), st.floats(0.01, 1), st.integers(2, 6))
def test_breadth_and_effective_rank_are_those_of_a_planted_stretch(seed, short, width):
    """Wherever the places are, a linear image of them has the breadth of the map that made it."""
    rng = np.random.default_rng(seed)
    places, axes = rng.normal(size=(40, 2)) * [9, 1], np.linalg.qr(rng.normal(size=(width, 2))).Q.T
    assert breadth(places * [1, short] @ axes + 7, places) == pytest.approx(short)
    white = np.linalg.qr(places - places.mean(0)).Q
    assert effective_rank(white * [1, short] @ axes + 7) == pytest.approx((1 + short) ** 2 / (1 + short**2))
