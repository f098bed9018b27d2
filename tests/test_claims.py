"""Every rule can hold and can fail, and no lesser result displaces a better one."""

import json
import os
from itertools import combinations, product

import pandas as pd
import pytest
from made_up import MadeUp

from worldreps._plumbing.text_tables import read_table
from worldreps._studies.finetune_tables import RECIPES
from worldreps._studies.ledger import COLUMNS, enter, update_ledger
from worldreps._studies.placing import Sweep
from worldreps._studies.results import make_tables
from worldreps.cities import _atlantis_claims, _claims, _why_study
from worldreps.errors import InputError
from worldreps.study import Rulebook, Study, Table, Trial

CLAIMS = _claims.CLAIMS | _atlantis_claims.CLAIMS | _why_study.CLAIMS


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
        {"measure": "cka", "models": which, "count": count, **common}
        | {"value": 0.3 if which == "untrained" else value}
        for which, (count, value) in product(["all", "learnt", "untrained"], [(1, 0.5), (2, 0.8), (3, 0.78)])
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
    gradients = [
        {"task": a, "other": b, "layer": layer, "cosine": -0.3 if "distance" in (a, b) else 0.7, "seed": 0}
        for a, b, layer in product(gives, gives, (1, 2))
    ]
    mechanisms = [
        {"tasks": task, "lost": 1000.0, "new": 10.0, "stranger_lost": 1000.0, "seed": 0}
        | ({"stranger": 20.0, "transplanted": 900.0} if task == "distance" else {"stranger": 900, "transplanted": 20})
        for task in gives
    ]
    trio = pd.concat([usual, pairs.assign(taught=False)], ignore_index=True)
    return {
        "shapes": pd.DataFrame({"tasks": ["distance", "angle"], "breadth": [0.1, 0.7], "rank": 15, "seed": 0}),
        "longer_models": pd.DataFrame({"breadth": [0.05], "score": 0.5, "seed": 0}),
        "elsewhere_transfer": trio.assign(role=_why_study.REAL),
        "transfer": usual,
        "island_transfer": pd.concat([usual, pairs.assign(taught=False)], ignore_index=True).assign(role="second"),
        "island_placement": pairs.assign(role="second"),
        "scattered_placement": pairs.copy(),
        "gradients": pd.DataFrame(gradients),
        "mechanisms": pd.DataFrame(mechanisms),
        "pair_transfer": pairs,
        "placement": pairs,
        "recipe_transfer": pd.concat([worse.assign(role=role) for role in RECIPES], ignore_index=True),
        "interventions": pd.DataFrame(interventions).assign(seed=0),
        "models": models.assign(r2=0.95, r2_untrained=0.0, r2_shuffled=0.0, r2_3pc=0.9, r2_3pc_untrained=0.0),
        "scores": scores.assign(guess=0.5),
        "mixed_scores": pd.DataFrame(paired),
        "angle_curves": pd.DataFrame(curves | common),
        "single_cka": pd.DataFrame(cka),
        "convergence": pd.DataFrame(convergence),
    }


def holds(claim, tables):
    return CLAIMS[claim][1](MadeUp(tables), 0).holds


SPOILERS = [
    ("map-emerges", "models", "tasks == 'angle'", "r2", 0.89),
    ("map-emerges", "models", "tasks == 'angle'", "r2_untrained", 0.1),
    ("probe-leads-accuracy", "angle_curves", "0 < step < 3", "probe_r2", 0),
    ("task-shapes-geometry", "single_cka", "tasks == other_tasks", "cka", 0.45),
    ("threads-and-sheets", "shapes", "tasks == 'distance'", "breadth", 0.25),
    ("threads-and-sheets", "shapes", "tasks == 'angle'", "breadth", 0.39),
    ("threads-thin-with-training", "longer_models", "seed == 0", "breadth", 0.1),
    ("real-region-diverges", "elsewhere_transfer", "tasks == 'distance'", "improvement", 0.41),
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
    ("distance-is-learnt-downstream", "mechanisms", "tasks == 'distance'", "transplanted", 40),
    ("hidden-subspace", "placement", "error == 100", "outside", 0.61),
    ("hidden-subspace", "placement", "error == 500", "x", -701),
    ("large-batch-hurts", "recipe_transfer", f"role == '{RECIPES[0]}'", "improvement", 0.51),
    ("large-batch-hurts", "recipe_transfer", f"role == '{RECIPES[0]}'", "old", 12),
    ("elicitation-helps", "recipe_transfer", "role == 'no elicitation' and not taught", "improvement", 0.51),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'patch'", "removed", 0.49),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'steer'", "removed", 0.24),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'random'", "removed", 0.21),
    ("map-is-causal", "interventions", "task == 'area' and edit == 'untrained'", "removed", 0.21),
]


@pytest.mark.parametrize(("claim", "table", "rows", "column", "value"), SPOILERS)
def test_a_rule_holds_until_its_evidence_is_spoilt(claim, table, rows, column, value):
    tables = as_published()
    assert holds(claim, tables)
    tables[table].loc[tables[table].eval(rows), column] = value
    assert holds(claim, tables) is not None and not holds(claim, tables)


def test_every_rule_is_shown_to_fail():
    assert {claim for claim, *_ in SPOILERS} == set(CLAIMS)


def test_branches_that_grow_thinner_are_still_no_threads_above_the_bar():
    tables = as_published()
    tables["shapes"]["breadth"], tables["longer_models"]["breadth"] = 0.35, 0.25
    assert not holds("threads-thin-with-training", tables)


def test_a_model_that_never_learnt_leaves_a_rule_untried():
    tables = as_published()
    tables["scores"].loc[tables["scores"].tasks == "distance", "learnt"] = False
    tables["angle_curves"]["probe_r2"] = [0, 0.3, 0.3, 0.3]
    assert holds("distance-diverges", tables) is None and holds("probe-leads-accuracy", tables) is None


YES, NO = Trial(0.9, 0.1, True), Trial(0.2, 0.1, False)


def sweep(reports, trials, preset="laptop", settings=(), seeds=None, **text):
    seeds, claims = seeds or tuple(range(len(trials))), Rulebook()
    text |= dict(says="It works.", rule="Over 0.5.", published="0.8", measured="R²", control="untrained")
    claims.add("works", **text)(lambda found, seed: trials[seeds.index(seed)])
    toy = Study("toy", ["compass"], "cities=30 test_rows=1", claims=claims)
    enter(Sweep(toy, preset, seeds, dict(each.split("=") for each in settings), reports, reports))
    return update_ledger(reports)[["claim", "preset", "seeds", "verdict"]].to_numpy().tolist()


def test_the_ledger_takes_the_largest_scale_that_could_be_tried_whatever_its_verdict(tmp_path):
    sweep(tmp_path, [YES] * 3)
    assert sweep(tmp_path, [Trial(0, 0, None)] * 3, "faithful") == [["works", "laptop", 3, "reproduced"]]
    assert read_table(tmp_path / "toy/faithful/verdicts.csv").verdict.item() == "not tested"
    assert sweep(tmp_path, [NO] * 3, "faithful") == [["works", "faithful", 3, "not reproduced"]]


def test_the_ledger_says_whether_a_claim_was_revised(tmp_path):
    for text, history in [({}, "as first written"), ({"revised": "the bar rose"}, "revised: the bar rose")]:
        sweep(tmp_path, [YES] * 3, **text)
        assert read_table(tmp_path / "claims.csv").history.item() == history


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


def finished_toy(folder, reduce):
    """A sweep of two runs that look finished, and a function that makes its one table."""
    toy = Study("toy", ["angle", "area"], tables=[Table("models", lambda step: True, reduce)])
    planned = Sweep(toy, "smoke", (0,), {}, folder, folder)
    for step in planned.steps:
        step.folder.mkdir()
        (step.folder / "complete").touch()
    return planned, lambda: make_tables(planned) or read_table(planned.folder / "models.csv")


def test_half_a_seeds_runs_do_not_replace_its_saved_rows(tmp_path):
    planned, table = finished_toy(tmp_path, lambda steps: pd.DataFrame({"seed": 0, "name": ["Nan"] * len(steps)}))
    assert table().name.tolist() == ["Nan", "Nan"]
    (planned.steps[0].folder / "complete").unlink()
    assert table().name.tolist() == ["Nan", "Nan"] and not planned.gaps


def test_a_table_is_made_again_only_if_its_runs_or_its_file_changed_or_its_code_is_not_ours(tmp_path):
    def reduce(steps):
        made.append(steps)
        return pd.DataFrame({"seed": [0], "version": len(made)})

    def version():
        return table().version.item()

    made, (planned, table) = [], finished_toy(tmp_path, reduce)
    assert [version(), version()] == [1, 2]
    reduce.__module__ = "worldreps._studies.model_tables"
    assert [version(), version()] == [3, 3]
    os.utime(planned.steps[0].folder / "complete", (0, 0))  # as after --force
    assert [version(), version()] == [4, 4]
    (planned.folder / "models.csv").write_text("seed,version\n0,99\n")
    assert version() == 5
    (planned.folder / "models.csv").unlink()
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
