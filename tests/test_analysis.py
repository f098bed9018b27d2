import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import lstsq, svd
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import KFold, cross_val_predict

from worldreps.analysis import (
    MEASURES,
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
)
from worldreps.boolean.world import matching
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


@settings(max_examples=60)
@given(
    n=st.integers(10, 80),
    d=st.integers(1, 100),
    noise=st.sampled_from([0.001, 0.5, 20]),
    decades=st.integers(0, 6),
    seed=st.integers(0, 10**6),
)
def test_the_probe_is_scikit_learns_ridge_for_tall_wide_and_lopsided_features(n, d, noise, decades, seed):
    x, y = linear(seed, n, d, noise)
    x = np.column_stack([x * np.logspace(0, -decades, d), x[:, 0]])  # the last repeats the first
    penalties = n * x.var(0).mean() * np.logspace(-7, 3, 11)
    expected, found = RidgeCV(penalties, gcv_mode="svd").fit(x, y), probe(x, y)
    assert np.allclose(found.weights, expected.coef_.T, rtol=0, atol=1e-6 * np.abs(expected.coef_).max())
    assert np.allclose(found.predict(x), expected.predict(x), atol=1e-6)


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


def test_worlds_tasks_and_measures_need_no_torch():
    code = "import sys, worldreps.world, worldreps.task, worldreps.analysis; sys.exit('torch' in sys.modules)"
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
