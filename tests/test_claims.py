"""Every rule can hold and can fail, and no lesser result displaces a better one."""

import json
import os
from itertools import combinations, product

import pandas as pd
import pytest

from worldreps._plumbing.text_tables import read_table
from worldreps._studies.ledger import COLUMNS, Claim, Trial, enter, row, update_ledger
from worldreps._studies.results import Results, StudyPlan
from worldreps._studies.steps import Step
from worldreps._studies.tables import Table
from worldreps.analysis import MEASURES
from worldreps.cities import _atlantis_claims, _claims, _conditions, _why_study
from worldreps.cities._atlantis_tables import RECIPES
from worldreps.cities._beyond_tables import BARELY_TOLD, HIGHER_RATE, REMEDIES, SHOWN, TOLD, UNTOLD
from worldreps.errors import InputError

CLAIMS = _claims.CLAIMS | _atlantis_claims.CLAIMS | _why_study.CLAIMS | _conditions.CLAIMS


def as_published():
    """Made-up tables in which every claim is true."""
    singles, common = ["distance", "angle", "area"], {"seed": 0, "layer": 3}
    models = pd.DataFrame({"tasks": ["distance", "angle", "all"], **common})
    scores = pd.DataFrame(
        [(task, task, seed, 1.0, True) for task in singles for seed in (0, 1)]
        + [("crossing", "crossing", 0, 0.5, False), ("all", "inside", 0, 0.9, True)],
        columns=["tasks", "task", "seed", "score", "learnt"],
    )
    cka = [
        {"tasks": a, "other_tasks": b, "other_seed": seed, **common}
        | {"cka": 0.0 if "crossing" in (a, b) else 0.9 if a == b else 0.4 if "distance" in (a, b) else 0.7}
        for a, b, seed in product([*singles, "crossing"], [*singles, "crossing"], (0, 1))
        if (a, 0) != (b, seed)
    ]
    convergence = [
        {"measure": measure, "models": which, "count": count, **common}
        | {"value": 0.3 if which == "untrained" else 1 - value if measure == "procrustes" else value}
        for measure, which, (count, value) in product(
            MEASURES, ["all", "learnt", "untrained"], [(1, 0.5), (2, 0.8), (3, 0.78)]
        )
    ]
    curves = {"step": [0, 1, 2, 3], "probe_r2": [0, 0.9, 0.9, 0.9], "angle": [60, 50, 40, 5], "angle_guess": 50}
    paired = {"tasks": ["area+crossing", "area+angle+crossing"], "task": "crossing", "score": [0.9, 0.5], "seed": 0}
    gives = {"distance": 0.1, "angle": 0.8, "perimeter": 0.6, "area": 0.7}
    transfer = [{"tasks": a, "task": b, "taught": a == b, "improvement": gives[a]} for a, b in product(gives, gives)]
    edits = {"patch": 0.9, "steer": 0.4, "random": 0.1, "untrained": 0.0}
    interventions = [
        {"task": task, "layer": layer, "edit": edit, "removed": edits[edit] * (layer == 2)}
        for task, layer, edit in product(singles, (1, 2), edits)
    ]
    usual = pd.DataFrame(transfer).assign(seed=0, home=10.0, old=12.0, role="usual")
    pairs = pd.DataFrame(
        {"tasks": f"{a}+{b}", "task": task, "seed": 0, "x": 0.0, "y": 0.0, "true_x": -350, "true_y": 350}
        | {"role": "usual"}
        | {"improvement": max(gives[a], gives[b]) + (-0.2 if a == "distance" else 0.1)}
        | ({"error": 500.0, "outside": 0.6} if a == "distance" else {"error": 100.0, "outside": 0.2})
        for (a, b), task in product(combinations(gives, 2), gives)
    )
    worse = usual.assign(improvement=usual.improvement - 0.1, old=20.0)
    cured = usual[usual.tasks == "distance"].assign(improvement=0.76)
    cured = pd.concat([cured, usual[usual.tasks == "angle"]])
    gradients = [
        {"task": a, "other": b, "layer": layer, "cosine": -0.3 if "distance" in (a, b) else 0.7, "seed": 0}
        for a, b, layer in product(gives, gives, (1, 2))
    ]
    mechanisms = [
        {"tasks": task, "lost": 1000.0, "new": 10.0, "stranger_lost": 1000.0, "seed": 0}
        | ({"stranger": 20.0, "transplanted": 900.0} if task == "distance" else {"stranger": 900, "transplanted": 20})
        for task in gives
    ]
    slopes = {TOLD: 0.5, BARELY_TOLD: 0.5, UNTOLD: 0.1, SHOWN: 0.9}
    updates = [(role, added, 1 + slopes[role] * added) for role in slopes for added in (0, 1)]
    trio = pd.concat([usual, pairs.assign(taught=False)], ignore_index=True)
    mirrored = usual.assign(role=_why_study.MIRRORED, improvement=0.8)
    new_tasks = {"distance": 0.1, "angle": 0.8, "manhattan": 0.1, "bearing": 0.1, "triangle": 0.7, "rough": 0.1}
    conditions = {"usual": (0.1, 0.6), "laptop parent": (0.4, 0.8), "large island": (0.1, 0.8)}
    conditions |= {"short budget": (0.1, 0.5)}
    return {
        "shapes": pd.DataFrame({"tasks": ["distance", "angle"], "breadth": [0.1, 0.7], "rank": 15, "seed": 0}),
        "elsewhere_transfer": pd.concat([trio.assign(role=_why_study.REAL), mirrored], ignore_index=True),
        "new_task_transfer": pd.DataFrame({"tasks": new_tasks.keys(), "improvement": new_tasks.values()}).assign(
            task="area", taught=False, seed=0, role="first"
        ),
        "condition_transfer": pd.DataFrame(
            {"role": role, "tasks": tasks, "improvement": value, "task": "area", "taught": False, "seed": 0}
            for role, (distance, pair) in conditions.items()
            for tasks, value in {"distance": distance, "angle": 0.8, "distance+angle": pair}.items()
        ),
        "transfer": usual,
        "island_transfer": pd.concat([usual, pairs.assign(taught=False)], ignore_index=True).assign(role="second"),
        "island_placement": pairs.assign(role="second"),
        "scattered_placement": pairs.copy(),
        "gradients": pd.DataFrame(gradients),
        "mechanisms": pd.DataFrame(mechanisms),
        "pair_transfer": pairs,
        "placement": pairs,
        "recipe_transfer": pd.concat([worse.assign(role=role) for role in RECIPES], ignore_index=True),
        "cures": pd.concat([cured.assign(role=role) for role in [*REMEDIES, HIGHER_RATE]], ignore_index=True),
        "updates": pd.DataFrame(updates, columns=["role", "added", "change"]).assign(questions=9, seed=0),
        "interventions": pd.DataFrame(interventions).assign(seed=0),
        "models": models.assign(r2=0.95, r2_untrained=0.0, r2_shuffled=0.0, r2_3pc=0.9, r2_3pc_untrained=0.0),
        "scores": scores.assign(guess=0.5),
        "mixed_scores": pd.DataFrame(paired),
        "angle_curves": pd.DataFrame(curves | common),
        "single_cka": pd.DataFrame(cka),
        "convergence": pd.DataFrame(convergence),
    }


def holds(claim, tables):
    def read(table):
        return tables["condition_transfer" if table is _conditions.CONDITION_TRANSFER else table.name]

    return CLAIMS[claim][1](read, 0).holds


SPOILERS = [
    ("map-emerges", "models", "tasks == 'angle'", "r2", 0.89),
    ("map-emerges", "models", "tasks == 'angle'", "r2_untrained", 0.1),
    ("probe-leads-accuracy", "angle_curves", "0 < step < 3", "probe_r2", 0),
    ("task-shapes-geometry", "single_cka", "tasks == other_tasks", "cka", 0.45),
    ("threads-and-sheets", "shapes", "tasks == 'distance'", "breadth", 0.25),
    ("threads-and-sheets", "shapes", "tasks == 'angle'", "breadth", 0.39),
    ("real-region-diverges", "elsewhere_transfer", "tasks == 'distance'", "improvement", 0.41),
    ("distance-carries-a-mirrored-island", "elsewhere_transfer", "tasks == 'distance'", "improvement", 0.29),
    ("distance-carries-a-mirrored-island", "elsewhere_transfer", "tasks == 'angle'", "improvement", 1.31),
    ("two-cities-predicts", "new_task_transfer", "tasks == 'bearing'", "improvement", 0.46),
    (
        "divergence-needs-precision",
        "condition_transfer",
        "role == 'laptop parent' and tasks == 'distance'",
        "improvement",
        0.19,
    ),
    (
        "harm-needs-a-small-island",
        "condition_transfer",
        "role == 'usual' and tasks == 'distance+angle'",
        "improvement",
        0.76,
    ),
    (
        "harm-needs-a-short-budget",
        "condition_transfer",
        "role == 'short budget' and tasks == 'distance+angle'",
        "improvement",
        0.56,
    ),
    ("distance-diverges", "single_cka", "tasks == 'area'", "cka", 0.39),
    ("crossing-fails-alone", "scores", "tasks == 'crossing'", "score", 0.6),
    ("crossing-learns-with-partner", "mixed_scores", "tasks == 'area+crossing'", "score", 0.69),
    ("multitask-convergence", "convergence", "count == 1 and measure == 'cka'", "value", 0.76),
    ("multitask-convergence", "convergence", "count == 3 and measure == 'cka'", "value", 0.74),
    ("seven-task-map", "models", "tasks == 'all'", "r2_3pc", 0.79),
    ("seven-task-map", "scores", "tasks == 'all'", "learnt", False),
    ("multitask-convergence-learnt-only", "convergence", "count == 1 and models == 'learnt'", "value", 0.8),
    ("transfer-depends-on-task", "transfer", "tasks == 'perimeter'", "improvement", -0.01),
    ("cka-predicts-transfer", "transfer", "tasks == 'distance'", "improvement", 0.9),
    ("givers-do-not-receive", "transfer", "task == 'distance'", "improvement", 0),
    ("divergent-task-harms", "pair_transfer", "error == 500", "improvement", 0.82),
    ("divergent-task-harms", "pair_transfer", "error == 100", "improvement", 0.66),
    ("atlantis-segregates", "placement", "error == 100", "error", 401),
    ("transfer-depends-on-task", "island_transfer", "tasks == 'distance'", "improvement", 0.71),
    ("divergent-task-harms", "island_transfer", "error == 500", "improvement", 0.82),
    ("atlantis-segregates", "island_placement", "error == 100", "error", 401),
    ("scattered-cities-segregate", "scattered_placement", "error == 100", "error", 251),
    ("distance-gradient-opposes", "gradients", "cosine < 0", "cosine", 0.01),
    ("distance-gradient-opposes", "gradients", "cosine > 0", "cosine", 0.29),
    ("distance-takes-a-shortcut", "mechanisms", "tasks == 'distance'", "stranger", 101),
    ("distance-takes-a-shortcut", "mechanisms", "tasks == 'angle'", "stranger", 40),
    ("distance-is-learnt-downstream", "mechanisms", "tasks == 'distance'", "transplanted", 40),
    ("divergence-cured", "cures", "role == 'combined' and tasks == 'angle'", "improvement", 0.82),
    ("hidden-subspace", "placement", "error == 100", "outside", 0.61),
    ("hidden-subspace", "placement", "error == 500", "x", -701),
    ("large-batch-hurts", "recipe_transfer", f"role == '{RECIPES[0]}'", "improvement", 0.51),
    ("large-batch-hurts", "recipe_transfer", f"role == '{RECIPES[0]}'", "old", 12),
    ("elicitation-helps", "recipe_transfer", "role == 'no elicitation' and not taught", "improvement", 0.51),
    ("divergence-cured", "cures", "role == 'combined'", "improvement", 0.74),
    *(
        (f"divergence-cured-{role.replace(' ', '-')}", "cures", f"role == '{role}'", "improvement", 0.74)
        for role in [*REMEDIES[:-1], HIGHER_RATE]
    ),
    ("answers-update", "updates", f"role == '{TOLD}' and added == 1", "change", 1.24),
    ("answers-update", "updates", f"role == '{UNTOLD}' and added == 1", "change", 1.31),
    ("answers-update-no-elicitation", "updates", f"role == '{BARELY_TOLD}' and added == 1", "change", 1.24),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'patch'", "removed", 0.49),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'steer'", "removed", 0.24),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'random'", "removed", 0.21),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'untrained'", "removed", 0.21),
    *(
        (f"multitask-convergence-{name}", "convergence", f"count == 2 and measure == '{name}'", "value", 0.5)
        for name in list(MEASURES)[1:]
    ),
]


@pytest.mark.parametrize(("claim", "table", "rows", "column", "value"), SPOILERS)
def test_a_rule_holds_until_its_evidence_is_spoilt(claim, table, rows, column, value):
    tables = as_published()
    assert holds(claim, tables)
    tables[table].loc[tables[table].eval(rows), column] = value
    assert holds(claim, tables) is not None and not holds(claim, tables)


def test_every_rule_is_shown_to_fail():
    assert {claim for claim, *_ in SPOILERS} | {"mirror-trap-predicts", "exact-digits-predicts"} == set(CLAIMS)


@pytest.mark.parametrize(("true", "carriers"), _why_study.PREDICTIONS.items())
def test_the_explanations_predict_different_things(true, carriers):
    tables = as_published()
    rows = tables["new_task_transfer"]
    rows["improvement"] = 0.1 + 0.7 * rows.tasks.isin([*carriers, "angle"])
    assert [name for name in _why_study.PREDICTIONS if holds(f"{name}-predicts", tables)] == [true]
    rows["improvement"] = 0.5  # distance does not diverge, so there is nothing to explain
    assert holds(f"{true}-predicts", tables) is None


def test_a_model_that_never_learnt_leaves_a_rule_untried():
    tables = as_published()
    tables["scores"].loc[tables["scores"].tasks == "distance", "learnt"] = False
    tables["angle_curves"]["probe_r2"] = [0, 0.3, 0.3, 0.3]
    tables["updates"].loc[tables["updates"].role == SHOWN, "change"] = 0
    assert holds("answers-update", tables) is None
    assert holds("distance-diverges", tables) is None and holds("probe-leads-accuracy", tables) is None


def two_steps(preset, seed, settings, runs):
    return [Step("toy", {"seed": seed}, runs / f"{preset}-{name}-seed{seed}") for name in "ab"]


TOY, YES, NO = StudyPlan("toy", "", two_steps, dict), Trial(0.9, 0.1, True), Trial(0.2, 0.1, False)


def sweep(reports, trials, preset="laptop", settings=(), seeds=None):
    results = Results(TOY, preset, seeds or tuple(range(len(trials))), list(settings), reports, reports)
    enter(results, [row(results, "works", Claim("It works.", "Over 0.5.", "0.8", "R²", "untrained"), trials)])
    return update_ledger(reports)[["claim", "preset", "seeds", "verdict"]].to_numpy().tolist()


def test_lesser_sweeps_leave_the_ledgers_best_row(tmp_path):
    best = ["works", "laptop", 3, "reproduced"]
    assert sweep(tmp_path, [YES] * 3, "smoke") == [["works", "smoke", 3, "inconclusive"]]
    assert sweep(tmp_path, [YES] * 3) == [best]
    assert sweep(tmp_path, [NO]) == sweep(tmp_path, [NO] * 4, "smoke") == [best]
    assert sweep(tmp_path, [NO] * 3, seeds=(7, 8, 9)) == [best]
    assert sweep(tmp_path, [NO], settings=["steps=9"]) == sweep(tmp_path, [NO] * 5) == [best]
    (saved,) = read_table(tmp_path / "claims.csv").to_dict("records")
    assert list(saved)[: len(COLUMNS)] == COLUMNS
    assert (saved["metric"], saved["rule"], saved["each_measured"]) == ("R²", "Over 0.5.", "0.9 0.9 0.9")


def test_one_seed_cannot_reproduce_a_claim(tmp_path):
    assert sweep(tmp_path, [YES]) == [["works", "laptop", 1, "inconclusive"]]


def test_trials_fill_a_ledger_that_has_nothing_else(tmp_path):
    assert sweep(tmp_path, [NO], settings=["steps=9"]) == [["works steps=9", "laptop", 1, "not reproduced"]]


def test_verdicts_stay_with_the_commit_that_reached_them(tmp_path, monkeypatch):
    credited = []
    for commit, trials in [("first", [YES] * 3), ("second", [YES] * 3), ("third", [NO] * 3)]:
        monkeypatch.setattr("worldreps._studies.ledger.commit", lambda commit=commit: commit)
        sweep(tmp_path, trials)
        credited.append(json.loads((tmp_path / "toy/laptop/about.json").read_text())["commit"])
    assert credited == ["first", "first", "third"]


def test_half_a_seeds_runs_do_not_replace_its_saved_rows(tmp_path):
    results = Results(TOY, "laptop", (0,), [], tmp_path, tmp_path)
    table = Table("runs", lambda step: True, lambda steps: pd.DataFrame({"seed": 0, "name": ["Nan"] * len(steps)}))
    for step in results.steps:
        step.folder.mkdir()
        (step.folder / "complete").touch()
    assert results.table(table).name.tolist() == ["Nan", "Nan"]
    (results.steps[0].folder / "complete").unlink()
    assert results.table(table).name.tolist() == ["Nan", "Nan"] and not results.gaps


def test_a_table_is_made_again_only_if_its_runs_or_its_file_changed_or_its_code_is_not_ours(tmp_path):
    results, made = Results(TOY, "laptop", (0,), [], tmp_path, tmp_path), []

    def reduce(steps):
        made.append(steps)
        return pd.DataFrame({"seed": [0], "version": len(made)})

    def version():
        return results.table(Table("runs", lambda step: True, reduce)).version.item()

    for step in results.steps:
        step.folder.mkdir()
        (step.folder / "complete").touch()
    assert [version(), version()] == [1, 2]
    reduce.__module__ = "worldreps.cities._tables"
    assert [version(), version()] == [3, 3]
    os.utime(results.steps[0].folder / "complete", (0, 0))  # as after --force
    assert [version(), version()] == [4, 4]
    (results.folder / "runs.csv").write_text("seed,version\n0,99\n")
    assert version() == 5
    (results.folder / "runs.csv").unlink()
    assert version() == 6


def test_results_that_we_cannot_read_are_refused_and_kept(tmp_path):
    sweep(tmp_path, [YES] * 3)
    (tmp_path / "claims.csv").write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match="is not a ledger"):
        update_ledger(tmp_path)
    assert (tmp_path / "claims.csv").read_text() == "my,own\n1,2\n"
    (tmp_path / "claims.csv").unlink()
    (tmp_path / "toy/laptop/about.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade worldreps"):
        update_ledger(tmp_path)
