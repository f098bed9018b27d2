"""The evidence world's generator, its theory, its networks and its measures."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import MadeUp
from processes import ROOT
from scipy import integrate, special, stats
from sklearn.linear_model import Ridge

from worldreps.errors import InputError
from worldreps.evidence import analysis
from worldreps.evidence._study import CLAIMS
from worldreps.evidence._tables import VARIANTS
from worldreps.evidence.analysis import angles, fixed_points, ood_probe, selectivity, sparseness
from worldreps.evidence.config import Config
from worldreps.evidence.networks import Network
from worldreps.evidence.runs import EvidenceRun, train
from worldreps.evidence.theory import even_normals, ideal_observer, r_squared, trilaterate
from worldreps.evidence.world import World
from worldreps.study import plan_sweep


def trials(count=4000, seed=0, **settings):
    torch.manual_seed(0)
    world = World(Config(**settings))
    return world, world.trials(count, torch.Generator().manual_seed(seed))


@given(st.integers(1, 8), st.integers(1, 12), st.integers(1, 50), st.floats(0.01, 2), st.integers(0, 999))
def test_trilateration_is_exact_in_the_span_and_says_when_that_is_not_everything(latents, tasks, time, sigma, seed):
    rng = np.random.default_rng(seed)
    normals, offsets = rng.normal(size=(tasks, latents)), rng.uniform(-0.3, 0.3, tasks)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    evidence = rng.uniform(-0.5, 0.5, (5, 1, latents)) + sigma * rng.normal(size=(5, time, latents))
    answers = ideal_observer(evidence, normals, sigma, offsets)
    found = trilaterate(answers, normals, sigma, time, offsets, partial=True)
    assert found.complete == (tasks >= latents)
    assert np.allclose(found.position, evidence.mean(1) @ np.linalg.pinv(normals) @ normals, atol=1e-7)
    if not found.complete:
        with pytest.raises(InputError, match=f"span {tasks} of {latents}"):
            trilaterate(answers, normals, sigma, time, offsets)


def test_many_parallel_boundaries_do_not_span():
    with pytest.raises(InputError, match="span 1 of 2"):
        trilaterate([1, 1, -1], [[1, 0], [1, 0], [-1, 0]], 0.2, 20)


def test_the_ideal_observer_is_bayes_rule():
    samples = np.array([0.3, -0.2, 0.15])
    above, below = (
        integrate.quad(lambda x: stats.norm.pdf(samples, x, 0.2).prod(), *ends)[0] for ends in [(0.1, 3), (-3, 0.1)]
    )
    assert special.expit(ideal_observer(samples[:, None], [[1]], 0.2, 0.1)) == pytest.approx(above / (above + below))


@pytest.mark.parametrize("count", [2, 3, 6, 24])
def test_even_lines_are_balanced_and_label_what_is_above_them(count):
    assert np.allclose(even_normals(count).T @ even_normals(count), count / 2 * np.eye(2))
    batch = trials(300, tasks=count)[1]
    x1, x2 = batch.latents.double().numpy().T[..., None]
    assert (batch.targets[:, -1].numpy() == (x2 > np.tan((np.arange(count) + 0.5) * np.pi / count) * x1)).all()


@pytest.mark.parametrize(
    ("noise", "laws", "lag"),
    [
        ("gaussian", [stats.norm(0, 0.2)] * 2, 0),
        ("autocorrelated", [stats.norm(0, 0.2)] * 2, 0.7),
        ("anisotropic", [stats.norm(0, 0.2), stats.norm(0, 0.4)], 0),
        ("gumbel", [stats.gumbel_r(0, 0.2)] * 2, 0),
    ],
)
def test_each_noise_has_its_law(noise, laws, lag):
    batch = trials(noise=noise, encoder="none")[1]
    errors = (batch.evidence - batch.latents[:, None]).numpy()
    assert all(stats.kstest(errors[:, t, d], law.cdf).pvalue > 0.001 for t in (0, 19) for d, law in enumerate(laws))
    assert np.corrcoef(errors[:, 7, 0], errors[:, 8, 0])[0, 1] == pytest.approx(lag, abs=0.05)
    assert torch.equal(batch.inputs[:, 1:-1, 1:], batch.evidence) and not batch.inputs[:, [0, -1], 1:].any()
    assert batch.inputs[0, :, 0].tolist() == 21 * [1] + [0]


def test_noise_after_the_encoder_correlated_latents_and_gain():
    world, batch = trials(500, noise="encoded")
    assert (batch.inputs[:, 1:-1, 1:] - world.encode(batch.latents)[:, None]).std() == pytest.approx(0.1, abs=0.002)
    points = trials(correlation=0.7, encoder="none")[1].latents.numpy() + 0.5
    assert stats.kstest(points[:, 1], "uniform").pvalue > 0.001
    assert np.corrcoef(stats.norm.ppf(points).T)[0, 1] == pytest.approx(0.7, abs=0.03)
    features = trials(1000, gain=2, sigma=0)[1].inputs[:, 1, 1:]
    assert features.mean(0).abs().max() < 0.5 and features.var(0).mean() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("encoder", "quartic"), [("squares", True), ("relu", False)])
def test_the_encoder_with_squares_is_a_polynomial(encoder, quartic):
    x = torch.linspace(-2, 2, 9).double()[:, None].expand(-1, 2)
    assert (World(Config(encoder=encoder)).double().encode(x).diff(5, 0).abs().max() < 1e-9) == quartic


def test_the_other_families_against_plain_loops():
    batch, thresholds = trials(200, family="interleaved", tasks=8)[1], [0.2 / 16, 0.2]
    for (x1, x2), target in zip(batch.latents.tolist(), batch.targets[:, -1, 8:].tolist()):
        assert target == [
            a * x1 > 0 < b * x2 and abs(x1 * x2) > t for a in (-1, 1) for b in (-1, 1) for t in thresholds
        ]
    assert torch.equal(trials(200, family="hyperbolic", tasks=8)[1].targets, batch.targets[..., 8:])
    assert {trials(2, seed, family="interleaved", tasks=8)[1].scored.start for seed in range(9)} == {0, 8}

    batch = trials(200, family="cued")[1]
    for (x1, x2), cue, target in zip(
        batch.latents.tolist(), batch.inputs[:, 5, 1].tolist(), batch.targets[:, -1].tolist()
    ):
        assert target == [x2 > x1 if cue else x1 + x2 > 0]

    batch, slope = trials(50, family="bound", tasks=4)[1], np.tan(1.5 * np.pi / 4)
    for samples, target in zip(batch.evidence.tolist(), batch.targets[:, 1:-1, 1].tolist()):
        total = 0
        for (x1, x2), expected in zip(samples, target):
            total = total if abs(total) == 5 else np.clip(total + x2 - slope * x1, -5, 5)
            assert total == pytest.approx(expected, abs=1e-4)
    assert not batch.inputs[..., 0].any() and (batch.targets.abs() == 5).any()


def test_the_rnns_against_pytorchs_and_their_equations():
    inputs, ours, theirs = (
        torch.randn(3, 6, 5),
        Network(Config(), 5, 2),
        torch.nn.RNN(5, 64, nonlinearity="relu", batch_first=True),
    )
    body = ours.body
    for mine, target in zip(
        [body.inward.weight, body.around.weight, body.inward.bias, torch.zeros(64)], theirs.parameters()
    ):
        target.data = mine.data
    assert torch.allclose(ours.run_with_cache(inputs)[1]["state"], theirs(inputs)[0], atol=1e-6)
    for kind, kept in ("leaky", 0.75), ("non-leaky", 1):
        other = Network(Config(network=kind, alpha=0.25), 5, 2)
        other.load_state_dict(ours.state_dict())
        r = other.run_with_cache(inputs)[1]["state"]
        assert torch.allclose(
            r[:, 4], kept * r[:, 3] + 0.25 * (body.inward(inputs[:, 4]) + body.around(r[:, 3])).relu(), atol=1e-6
        )


@pytest.mark.parametrize("latents", [1, 2, 5])
def test_the_ood_probe_against_scikit_learn(latents):
    rng = np.random.default_rng(0)
    y = rng.uniform(-0.5, 0.5, (600, latents))
    x = np.tanh(3 * y @ rng.normal(size=(latents, 12))) + 0.1 * rng.normal(size=(600, 12))
    regions = [(a * y[:, 0] > 0) & (b * y[:, 1] > 0) for a in (-1, 1) for b in (-1, 1)] if latents == 2 else (y > 0).T
    scores = []
    for held in regions:
        fitted = Ridge(0.01 * (~held).sum() * x[~held].var(0).mean()).fit(x[~held], y[~held])
        scores.append(1 - np.square(fitted.predict(x[held]).reshape(-1, latents) - y[held]).mean() * 12)
    assert ood_probe(x, y, ridge=0.01) == pytest.approx(np.median(scores))
    assert ood_probe(x, y) == pytest.approx(ood_probe(1e6 * x + 1e7, y)) and ood_probe(rng.permutation(x), y) < 0


def test_the_probes_ridge_is_chosen_without_the_region_that_it_is_scored_on(monkeypatch):
    calls, real, y = [], analysis._scores, np.random.default_rng(0).uniform(-0.5, 0.5, (200, 2))
    monkeypatch.setattr(analysis, "_scores", lambda *given: calls.append(given[2:4]) or real(*given))
    ood_probe(y, y)
    assert len(calls) == 16
    for start in range(0, 16, 4):
        *rehearsals, (fit, held) = calls[start : start + 4]
        assert not any((rows & held).any() for rows in [fit, *(rows for pair in rehearsals for rows in pair)])


def test_angles_selectivity_and_sparseness_against_direct_computations():
    rng = np.random.default_rng(0)
    y, random = rng.uniform(-0.5, 0.5, (300, 2)), stats.uniform_direction(5).rvs(100_000, rng)
    x = y @ [[1, 0, 0, 0, 0], [0.5, 0.75**0.5, 0, 0, 0]]
    found = angles(x, y)
    assert found[:4] == pytest.approx((120, 0.5, 0.5, 3**0.5), rel=1e-3)
    assert found.chance == pytest.approx(abs(random[:, 0]).mean(), abs=0.003)
    assert np.allclose(selectivity(x, y)[:2], np.corrcoef(x[:, :2].T, y.T)[:2, 2:])
    assert sparseness(rng.normal(size=(100_000, 1)).clip(0)) == pytest.approx(1 - 1 / np.pi, abs=0.005)


def test_a_linear_rnns_one_fixed_point_and_its_time_constants():
    network = Network(Config(width=2), 1, 1).requires_grad_(False)
    network.body.around.weight[:], network.body.inward.bias[:] = torch.tensor([[0.6, 0.1], [0, 0.2]]), torch.ones(2)
    found = fixed_points(network, torch.zeros(1), np.zeros((1, 2)), steps=2500)
    assert np.allclose(found.states, [[2.8125, 1.25]], atol=0.01)
    assert np.allclose(found.time_constants, -1 / np.log([[0.6, 0.2]]), rtol=1e-4)
    with pytest.raises(InputError, match="Only the leaky"):
        fixed_points(Network(Config(network="lstm"), 1, 1), torch.zeros(1), np.zeros((1, 64)))


def test_training_repeats_with_dropout_leaves_the_world_alone_and_the_callers_generator(tmp_path):
    before = torch.get_rng_state()
    a, b = (train("smoke", 3, "network=transformer dropout=0.3", tmp_path / name, progress=False) for name in "ab")
    assert torch.equal(torch.get_rng_state(), before) and torch.equal(
        a.model().readout.weight, b.model().readout.weight
    )
    other = train("smoke", 3, "network=lstm tasks=6", tmp_path / "a", progress=False)
    assert all(map(torch.equal, a.world.encoder.parameters(), other.world.encoder.parameters()))


def test_a_stored_run_opens_whole():
    run = EvidenceRun(ROOT / "tests/data/evidence-format-1")
    batch = run.world.trials(1000, torch.Generator().manual_seed(0))
    right = (run.model()(batch.inputs)[:, -1] > 0) == (batch.targets[:, -1] > 0.5)
    assert right.float().mean() == pytest.approx(run.metrics["accuracy"], abs=0.04) and run.metrics["accuracy"] > 0.7
    assert run.states(batch, 0).shape == (1000, 7, 8)


def test_the_paper_preset_covers_the_large_worlds_and_laptop_does_not(tmp_path):
    for preset, largest in ("paper", "D30-N256"), ("laptop", "D10-N24"):
        names = [step.folder.name for step in plan_sweep("evidence", preset, seeds=3, runs=tmp_path).steps]
        assert any(largest in name for name in names) and any("D20" in name for name in names) == (preset == "paper")
    with pytest.raises(InputError, match="chooses each network's latents"):
        len(plan_sweep("evidence", "smoke", settings="latents=3").steps)
    with pytest.raises(InputError, match="family=linear"):
        len(plan_sweep("evidence", "smoke", settings="family=bound").steps)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: r_squared(np.zeros(5), np.zeros((5, 1))), "shape"),
        (lambda: ideal_observer(np.zeros((4, 2)), even_normals(3), 0.2, [0, 0]), "offset"),
        (lambda: trilaterate(np.zeros(3), even_normals(3), 0.2, 4, [0, 0]), "offset"),
        (lambda: ideal_observer(np.zeros((4, 2)), even_normals(3), 0), "needs some noise"),
        (lambda: EvidenceRun(ROOT / "tests/data/evidence-format-1").trials("encoder=none"), "setting of a trial"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


CONTROLS = dict(untrained=0.5, averaged=0.9, chance=0.1, encoding_untrained=0.3, encoding_averaged=0.1)


def spoilt(variant):
    return [0.7 if role == variant else 0.9 for role in VARIANTS]


@pytest.mark.parametrize(
    ("claim", "rows", "column", "holds", "fails"),
    [
        ("tasks-give-abstraction", dict(role="tasks", tasks=[2, 24], untrained=0.5), "ood", [0.7, 0.95], [0.94, 0.95]),
        ("needs-spanning-tasks", dict(role="latents", tasks=[2, 4], latents=4, ood=0.8, rest=0.5), "span", 0.9, 0.6),
        ("needs-spanning-tasks", dict(role="latents", tasks=[2, 4], latents=4, span=0.9, rest=0.5), "ood", 0.8, 0.6),
        ("noise-helps", dict(role="noise", sigma=[0.1, 0.4]), "ood", [0.6, 0.8], [0.8, 0.8]),
        ("width-matters", dict(role="width", width=[16, 32, 64]), "ood", [0.2, 0.5, 0.9], [0.7, 0.8, 0.9]),
        ("survives-variants", dict(role=list(VARIANTS), ood=0.9, ceiling=0.95), "untrained", 0.5, 0.95),
        ("survives-variants", dict(role=list(VARIANTS), ood=0.75), "ceiling", 0.87, 0.97),
        *(
            ("survives-variants", dict(role=list(VARIANTS), ceiling=0.95), "ood", spoilt("no encoder"), spoilt(role))
            for role in VARIANTS
            if role not in ("usual", "one cued task", "no encoder")
        ),
        (
            "many-tasks-orthogonalise",
            dict(role="angles", network=2 * ["leaky", "transformer"], tasks=[4, 4, 64, 64]),
            "encoding",
            [0.5, 0.2, 0.1, 0.1],
            [0.5, 0.6, 0.1, 0.1],
        ),
        ("near-ideal-observer", dict(role=list(VARIANTS), ideal=0.9, untrained=0.5), "ood", 0.88, 0.8),
        ("sparse-without-penalty", dict(role=["usual"], active=0.7, sparseness=0.8), "active_untrained", 0.2, 0.68),
    ],
)
def test_each_rule_can_hold_and_can_fail(claim, rows, column, holds, fails):
    for values, expected in (holds, True), (fails, False):
        table = pd.DataFrame({"seed": 0, **CONTROLS, **rows, column: values})
        assert CLAIMS[claim][1](MadeUp(table), 0).holds is expected
