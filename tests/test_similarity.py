"""Each measure against an independent library, and the nulls, intervals and probes built on them."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.stats
import torch
from ckatorch.core import cka_base
from hypothesis import given, settings
from hypothesis import strategies as st
from rsatoolbox.data import Dataset
from rsatoolbox.rdm import calc_rdm, compare
from skdim.id import MLE
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.neighbors import kneighbors_graph

from worldreps.analysis import (
    MEASURES,
    answer_gradients,
    bootstrap_interval,
    cka,
    intrinsic_dimension,
    mutual_knn,
    outside_subspace,
    permutation_null,
    probe_sites,
    procrustes,
    rbf_cka,
    rsa,
    svcca,
)
from worldreps.errors import InputError
from worldreps.model import Architecture, Decoder
from worldreps.qwen2 import to_qwen2

few = settings(max_examples=20)


def related(n, d, e, seed, noise=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, x @ rng.normal(size=(d, e)) + noise * rng.normal(size=(n, e))


pairs = st.builds(related, st.integers(14, 50), st.integers(2, 20), st.integers(2, 20), st.integers(0, 10**6))


@few
@given(pairs, st.booleans())
def test_linear_cka_equals_ckatorch(pair, debiased):
    assert cka(*pair, debiased) == pytest.approx(cka_base(*map(torch.tensor, pair), unbiased=debiased).item(), abs=1e-6)


@few
@given(pairs, st.sampled_from([0.4, 1, 3]))
def test_rbf_cka_equals_ckatorch(pair, width):
    """ckatorch's median counts each row's distance to itself, so its kernels are asked for our σ one at a time."""
    from ckatorch.utils import center_gram_matrix, rbf_kernel

    kernels = []
    for x in pair:
        distances = scipy.spatial.distance.pdist(x)
        theirs = torch.tensor(scipy.spatial.distance.squareform(distances)).median().item()
        kernels.append(center_gram_matrix(rbf_kernel(torch.tensor(x), width * np.median(distances) / theirs)).flatten())
    assert rbf_cka(*pair, width) == pytest.approx(torch.cosine_similarity(*kernels, dim=0).item(), abs=1e-6)


@few
@given(pairs)
def test_rsa_equals_rsatoolbox(pair):
    theirs = compare(*(calc_rdm(Dataset(x), "euclidean") for x in pair), method="spearman")
    assert rsa(*pair) == pytest.approx(theirs.item(), abs=1e-7)


@few
@given(pairs)
def test_procrustes_equals_scipy(pair):
    """scipy also rescales one shape to fit, so its disparity is sin² of the angle whose chord we give."""
    padded = [np.pad(x, [(0, 0), (0, 20 - x.shape[1])]) for x in pair]
    angle = np.arcsin(np.sqrt(scipy.spatial.procrustes(*padded)[2]))
    assert procrustes(*pair) == pytest.approx(2 * np.sin(angle / 2), abs=1e-7)


@few
@given(pairs, st.integers(1, 12))
def test_mutual_knn_equals_scikit_learn(pair, k):
    first, second = (kneighbors_graph(x, k) for x in pair)
    assert mutual_knn(*pair, k) == pytest.approx(first.multiply(second).sum() / first.sum())


@few
@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 10**6), st.sampled_from([0.8, 0.99]))
def test_svcca_is_the_mean_cosine_of_scipys_angles_between_scikit_learns_components(d, e, seed, variance):
    pair = related(60, d, e, seed)
    kept = [PCA(variance, svd_solver="full").fit_transform(x) for x in pair]
    assert svcca(*pair, variance) == pytest.approx(np.cos(scipy.linalg.subspace_angles(*kept)).mean(), abs=1e-7)


def test_svcca_of_wide_noise_is_not_one():
    assert svcca(*np.random.default_rng(0).normal(size=(2, 40, 200))) < 0.7


def test_tied_neighbours_do_not_agree_merely_by_their_order():
    x, y = np.random.default_rng(0).integers(2, size=(2, 200, 1))
    assert mutual_knn(x, y) < 0.07


@few
@given(pairs, st.integers(4, 12))
def test_intrinsic_dimension_equals_scikit_dimension(pair, k):
    assert intrinsic_dimension(pair[0], k) == pytest.approx(MLE().fit(pair[0], n_neighbors=k).dimension_, rel=1e-6)


def test_repeated_rows_do_not_change_the_dimension():
    x = related(100, 2, 2, 0)[0]
    assert intrinsic_dimension(np.vstack([x, x[:50]])) == pytest.approx(intrinsic_dimension(x))


@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.parametrize(("scale", "offset"), [(1e-150, 0), (1e150, 0), (3, 1e7)])
def test_no_measure_depends_on_scale_offset_rotation_or_order(name, scale, offset):
    (x, y), measure, rng = related(40, 6, 9, 0), MEASURES[name], np.random.default_rng(1)
    moved, order = scale * x @ np.linalg.qr(rng.normal(size=(6, 6))).Q + offset, rng.permutation(40)
    assert measure(y[order], moved[order]) == pytest.approx(measure(x, y), abs=1e-6)


@pytest.mark.parametrize("measure", [*MEASURES.values(), permutation_null, bootstrap_interval])
def test_input_with_no_answer_is_refused(measure):
    x, y = related(30, 3, 3, 0)
    for bad in np.ones_like(x), x[:-1], x[:2], np.where(x > 1, np.nan, x), x[:, :, None]:
        with pytest.raises(InputError):
            measure(bad, y)


def test_impossible_options_are_refused():
    x, y = related(30, 3, 3, 0)
    for call, cause in [
        (lambda: rbf_cka(x, y, 0), "width=0"),
        (lambda: rbf_cka(np.arange(30) == 0, y), "median distance is 0"),
        (lambda: mutual_knn(x, y, 0), "k=0"),
        (lambda: mutual_knn(x, y, 29), "at least 31 rows"),
        (lambda: intrinsic_dimension(x, 30), "k=30"),
        (lambda: permutation_null(x, y, "ckaa"), "Did you mean 'cka'"),
        (lambda: permutation_null(x, y, repeats=0), "repeats=0"),
        (lambda: bootstrap_interval(x, y, level=95), "level=95"),
        (lambda: probe_sites(x, y), "layers, items, positions, width"),
        (lambda: rsa(np.arange(8001), np.arange(8001)), "at most 8,000 rows"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


@pytest.mark.parametrize("name", ["cka", "debiased-cka", "procrustes"])
def test_50_000_rows_need_no_square_matrix(name):
    x, y = related(50_000, 8, 8, 0)
    tracemalloc.start()
    value, peak = MEASURES[name](x, y), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < value < 1 and peak < 20 * x.nbytes


@pytest.mark.parametrize(("name", "side"), [("cka", "greater"), ("procrustes", "less")])
def test_the_permutation_null_agrees_with_scipy(name, side):
    x, y = related(25, 3, 3, 0, noise=6)
    theirs = scipy.stats.permutation_test(
        [np.arange(25)],
        lambda order: MEASURES[name](x, y[order]),
        permutation_type="pairings",
        n_resamples=999,
        alternative=side,
        rng=0,
    )
    ours = permutation_null(x, y, name, repeats=999)
    assert 0.01 < theirs.pvalue < 0.9 and ours.p == pytest.approx(theirs.pvalue, abs=0.05)
    assert ours.shuffled.mean() == pytest.approx(theirs.null_distribution.mean(), rel=0.05)


def test_the_interval_agrees_with_scipys_bootstrap_where_that_is_sound():
    x, y = related(600, 3, 3, 0)
    theirs = scipy.stats.bootstrap(
        [np.arange(600)], lambda rows: cka(x[rows], y[rows]), n_resamples=600, method="percentile", rng=0
    ).confidence_interval
    assert bootstrap_interval(x, y, repeats=600) == pytest.approx(theirs, abs=0.12 * (theirs.high - theirs.low))


def test_probes_by_site_agree_with_scikit_learn():
    x, y = related(400, 4, 2, 0)
    groups, activations = np.arange(400) // 40, np.zeros((2, 400, 3, 4))
    activations[1, :, 2] = x
    (found,) = probe_sites(activations, y, groups).itertuples()
    theirs = r2_score(y, cross_val_predict(LinearRegression(), x, y, groups=groups, cv=GroupKFold(5)))
    assert (found.layer, found.position) == (1, 2) and found.r2_new_groups == pytest.approx(theirs, abs=0.005)
    assert found.r2 == pytest.approx(theirs, abs=0.02) and found.r2_shuffled < 0.02


def test_answer_gradients_equal_transformers():
    model = Decoder(Architecture(vocabulary=20, layers=3, width=32, heads=2, mlp=24))
    tokens = torch.randint(4, 20, (5, 12), generator=torch.Generator().manual_seed(0))
    tokens[0, -1] = 0  # a shorter answer, padded
    labels = tokens.masked_fill((torch.arange(12) < 9) | (tokens == 0), -100)
    output = to_qwen2(model)(tokens, labels=labels, output_hidden_states=True)
    theirs = torch.autograd.grad(output.loss * (labels >= 0).sum(), output.hidden_states[:3])  # the last is normed
    with torch.no_grad():
        ours = answer_gradients(model.requires_grad_(False), tokens[:, :9].numpy(), tokens[:, 9:].numpy())
    assert ours.shape == (4, 5, 11, 32) and np.allclose(ours[:3], torch.stack(theirs)[:, :, :11], atol=1e-4)


@given(seed=st.integers(0, 10**6), variance=st.floats(0.05, 0.99), scale=st.sampled_from([1e-20, 1, 1e20]))
def test_the_share_outside_a_subspace_is_scikit_learns(seed, variance, scale):
    rng = np.random.default_rng(seed)
    old, new = rng.normal(size=(40, 8)) * np.arange(1, 9), rng.normal(3, 2, size=(6, 8))
    fit = PCA(variance, svd_solver="full").fit(old)
    theirs = np.square(new - fit.inverse_transform(fit.transform(new))).sum() / np.square(new - fit.mean_).sum()
    assert outside_subspace(scale * (old + 7), scale * (new + 7), variance) == pytest.approx(theirs, abs=1e-9)
