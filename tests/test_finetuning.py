"""Fine-tuning: what a model is told, what it starts from, and what it may change."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from test_training import arrays, interrupt

from worldreps._runs.finetuning_job import _passes, material
from worldreps._runs.transfer import improvement
from worldreps._studies.steps import left_to_do, step_for
from worldreps.analysis import outside_subspace, probe, representations
from worldreps.config import split_settings
from worldreps.errors import InputError
from worldreps.experiment import Experiment
from worldreps.finetuning import finetune, plan_finetuning, transfer
from worldreps.job import plan
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain
from worldreps.report import write_report
from worldreps.store import Run
from worldreps.study import plan_sweep
from worldreps.task import TASKS
from worldreps.world import Plane


@pytest.fixture(scope="module")
def tuned(smoke_run, tmp_path_factory):
    job = plan_finetuning(smoke_run, "angle", settings="lr=0.01 blocks=1")
    return job, finetune(job, tmp_path_factory.mktemp("runs"), progress=False)


def sets(questions):
    return {frozenset(questions.world.ids[row[row >= 0]]) for row in questions.cities}


def test_no_test_question_is_taught_by_any_task_and_new_cities_take_every_position():
    job = plan_finetuning(plan("smoke"), "distance,perimeter", settings="rows=3000 elicitation=100 test_rows=100")
    taught, elicitation = material(job)
    seen, examined = (set().union(*map(sets, groups)) for groups in (taught + elicitation, job.tests + job.new_tests))
    assert len(examined) > 500 and not seen & examined
    new = set(job.world.ids[job.new])
    assert {len(cities & new) for group in [taught[0], *elicitation, *job.new_tests] for cities in sets(group)} == {1}
    assert {len(cities & new) for group in [taught[1], *job.tests] for cities in sets(group)} == {0}
    assert np.allclose(job.new[taught[0].cities].mean(0), 0.5, atol=0.05)


def test_it_starts_as_its_parent_and_changes_only_the_blocks_allowed(smoke_run, tuned):
    parent, start, end = (model.state_dict() for model in (smoke_run.model(), tuned[1].model(0), tuned[1].model()))
    assert all(torch.equal(parent[name], start[name]) for name in parent)
    changed = {name for name in parent if not torch.equal(parent[name], end[name])}
    assert changed == {name for name in parent if name.startswith(("embedding.", "blocks.0."))}


def test_the_stored_fine_tune_is_the_one_that_was_measured(smoke_run, tuned):
    job, run = tuned[0], Run(tuned[1].folder)
    table = transfer(run).set_index("task")
    assert table.taught.tolist() == [name == "angle" for name in TASKS]
    for column, model, test in [
        ("lost", smoke_run.model(), job.new_tests[2]),
        ("home", smoke_run.model(), job.tests[2]),
        ("new", run.model(), job.new_tests[2]),
        ("old", run.model(), job.tests[2]),
    ]:
        assert table.loc["angle", column] == pytest.approx(
            test.task.score(ask(model, run.tokenizer, test), test.answers)
        )
    cities, new = run.representations(), run.probed.regions == "Atlantis"
    assert np.array_equal(run.prompts[~new], smoke_run.prompts)
    assert np.allclose(representations(run.model(), run.prompts), cities, atol=1e-5)
    placed = probe(cities[~new], run.probed.xy[~new]).predict(cities[new])
    assert run.curves.new_error.iloc[-1] == pytest.approx(np.linalg.norm(placed - run.probed.xy[new], axis=1).mean())
    assert run.record["parent"] == smoke_run.folder.name


def test_a_resumed_fine_tune_ends_bit_for_bit_where_an_uninterrupted_one_does(tmp_path, monkeypatch):
    parent = plan("smoke", "angle,compass", settings="steps=2 test_rows=2 text=city loss=full")
    job = plan_finetuning(parent, "compass", settings="second_stage=6 checkpoints=4 test_rows=2")
    whole = finetune(job, tmp_path / "whole")
    assert len(whole.tokenizer.vocabulary) == len(pretrain(parent, tmp_path / "whole").tokenizer.vocabulary) + 12
    for at in 8, 16:  # it resumes within the first stage, and then within the second
        interrupt(job, tmp_path / "cut", at, train=finetune)
    assert arrays(finetune(job, tmp_path / "cut").folder) == arrays(whole.folder)


@pytest.mark.parametrize("second_stage", [0, 5])
def test_elicitation_is_mixed_in_or_comes_after_with_a_rate_of_its_own(smoke_run, second_stage):
    job = plan_finetuning(smoke_run, "angle", settings={"second_stage": second_stage})
    update = Experiment(job, smoke_run.folder)
    words = [set(batch.tokens[:, 1].tolist()) for batch in islice(update.batches(0), job.config.steps)]
    assert len(set().union(*words[:10])) == (1 if second_stage else 7)
    assert len(set().union(*words[10:])) == (7 if second_stage else 0)
    rates = [job.schedule(step, job.config) for step in range(job.config.steps)]
    assert rates.count(1) == (2 if second_stage else 1) and rates[9] < 0.2


@given(count=st.integers(1, 20), size=st.integers(1, 30), start=st.integers(0, 9))
def test_passes_see_every_row_once_and_can_start_anywhere(count, size, start):
    batches = list(islice(_passes(np.arange(count), size, 0, 0), 20))
    assert sorted(sum(batches, [])[:count]) == list(range(count))
    assert next(_passes(np.arange(count), size, 0, start)) == batches[start]


@given(*[st.floats(1, 4000)] * 3)
def test_improvement_is_the_papers_formula(score, lost, home):
    ours = improvement(TASKS["distance"], score, lost, home)
    if lost > 1.01 * home:
        assert ours == pytest.approx(np.log(lost / score) / np.log(lost / home), abs=1e-9)
    elif lost <= home:
        assert np.isnan(ours)


def test_a_name_depends_on_the_parent_and_the_lesson_but_not_on_the_hardware(smoke_run):
    name = plan_finetuning(plan("smoke"), "angle").name
    assert name == plan_finetuning(smoke_run, "angle", settings="compile=false").name
    others = [plan_finetuning(plan("smoke", seed=1), "angle"), plan_finetuning(smoke_run, "angle", settings="replay=1")]
    others += [plan_finetuning(load(preset), "angle", settings="test_rows=2") for preset in ("laptop", "demo")]
    assert len({name, *(job.name for job in others)}) == 5


def test_a_sweeps_step_names_the_run_that_its_notebook_will_make():
    steps = plan_sweep("atlantis", "smoke", 1, "lr=0.002 finetune.lr=0.003").steps
    step = next(step for step in steps if step.needs and step.parameters["tasks"] == "crossing")
    assert step.parameters["settings"] == ["lr=0.002", "finetune.lr=0.003", "finetune.island=3"]
    parent = plan("smoke", step.parameters["parent"], 1, "lr=0.002")
    job = plan_finetuning(parent, "crossing", 1, "lr=0.003 island=3")
    assert (step.folder.name, step.needs[0].folder.name) == (job.name, job.parent.name)
    for step in (step for step in steps if step.needs and step.role):
        before, after = split_settings(step.parameters["settings"])
        parent = plan("smoke", step.parameters["parent"], 1, before)
        assert step.folder.name == plan_finetuning(parent, step.parameters["tasks"], 1, after).name


def test_stating_a_setting_at_its_usual_value_changes_no_name():
    parent = plan("smoke")
    lesson = plan_finetuning(parent, "angle")
    assert plan("smoke", settings=[f"{name}={value}" for name, value in parent.config]).name == parent.name
    assert plan_finetuning(parent, "angle", settings=dict(lesson.tuning)).name == lesson.name


def test_moved_cities_are_new_and_an_unchanged_world_has_none(smoke_run):
    cities = smoke_run.world.cities.copy()
    cities.loc[:9, "x"] += 50
    assert np.flatnonzero(plan_finetuning(smoke_run, "angle", world=Plane(cities)).new).tolist() == list(range(10))
    run = finetune(plan_finetuning(smoke_run, "area", settings="new_cities=0 steps=1 test_rows=2"))
    assert set(TASKS) < set(run.curves)
    with pytest.raises(InputError, match="taught no new cities"):
        transfer(run)


def test_a_regional_lesson_is_examined_on_the_whole_world_and_rehearsal_covers_every_task(smoke_run):
    job = plan_finetuning(smoke_run, "distance", settings=["regions=India+Southeast Asia+China", "rehearsal=6"])
    taught, _ = material(job)
    named = {region for group in taught for region in job.world.regions[group.cities[group.cities >= 0]]}
    assert named == {"India", "Southeast Asia", "China", "Atlantis"}
    assert len(set(job.world.regions[job.tests[0].cities].flat)) > 5
    assert [(group.task.name, len(group)) for group in taught[2:]] == [(name, 6) for name in TASKS]


def test_the_penalty_draws_new_cities_into_the_old_subspace(smoke_run):
    def outside(weight):
        run = finetune(plan_finetuning(smoke_run, "distance", settings=f"lr=0.003 test_rows=2 subspace={weight}"))
        new = run.probed.regions == "Atlantis"
        return outside_subspace(smoke_run.representations(), run.representations()[new])

    assert outside(1000) < 0.7 * outside(0)


def test_a_parent_with_a_token_a_city_can_be_taught_to_write_cities():
    parent = plan("smoke", "count", settings="steps=2 test_rows=2 text=city")
    run = finetune(plan_finetuning(parent, "nearest", settings="steps=2 test_rows=2 scattered=true"))
    assert transfer(run).task.tolist() == ["count", "nearest"]
    before = pretrain(parent)
    rows = [run.tokenizer.vocabulary.index(word) for word in before.tokenizer.vocabulary]
    assert torch.equal(run.model(0).embedding.weight[rows], before.model().embedding.weight)
    assert run.model().head.out_features == len(run.tokenizer.vocabulary) > before.model().head.out_features


def test_what_cannot_be_done_is_refused(smoke_run, tuned):
    strangers = plan("smoke", settings="world_seed=1").world
    for attempt, cause in [
        (lambda: plan_finetuning(smoke_run, "angle", settings="blocks=3"), "the model has 2"),
        (lambda: plan_finetuning(smoke_run, "angle", settings="width=64"), "Unknown field 'width'"),
        (lambda: plan_finetuning(smoke_run, "angle", settings="second_stage=5 elicitation=0"), "second stage needs"),
        (lambda: plan_finetuning(smoke_run, "angle", world=strangers), "as the model knew them"),
        (lambda: plan_finetuning(tuned[1], "angle", settings="from_step=7"), "has checkpoints at"),
        (lambda: plan_finetuning(smoke_run, "angle", settings="regions=Indai"), "Did you mean 'India'"),
        (lambda: plan_finetuning(smoke_run, "angle", settings="subspace=1 new_cities=0"), "needs new cities"),
        (lambda: plan_sweep("atlantis", "smoke", 0, "finetune.new_cities=0").steps, "only fine-tuning sees"),
        (lambda: pretrain(tuned[0]), "Give it to `finetune`"),
        (lambda: finetune(plan("smoke")), "has no parent"),
        (lambda: write_report(tuned[1]), "is a fine-tune"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()


@pytest.mark.parametrize("format_1", [False, True])
def test_a_fine_tune_is_made_again_only_if_its_parent_now_has_other_weights(tmp_path, format_1):
    parent = plan("smoke", "angle", settings="steps=4 checkpoints=1 test_rows=4")
    job = plan_finetuning(parent, "angle", settings="steps=2")
    step, first = step_for(job), finetune(job, progress=False)
    if format_1:
        record = {name: value for name, value in first.record.items() if name not in ("parent_weights", "edits")}
        (first.folder / "run.json").write_text(json.dumps(record))
    trained = pretrain(parent, force=True, progress=False)
    assert step.done and finetune(job).metrics == first.metrics

    weights = trained.model().state_dict()
    weights["norm.weight"] += 1e-6  # as after training on another processor
    save_file(weights, trained.folder / "weights/00000004.safetensors")
    assert not step.done and left_to_do([step]) == [step]
    assert torch.equal(finetune(job, progress=False).model(0).norm.weight, weights["norm.weight"]) and step.done


def test_a_fine_tune_scores_the_prompt_from_its_first_step_if_its_parent_came_to():
    parent = pretrain(plan("smoke", "angle", settings="steps=4 loss=full prompt_from=0.5 test_rows=4"), progress=False)
    assert next(Experiment(plan_finetuning(parent, "angle"), parent.folder).batches(0)).weights[:, 1:5].all()


def test_a_fine_tune_can_start_from_a_checkpoint_or_from_another_fine_tune(tmp_path):
    def same(a, b):
        return all(torch.equal(x, y) for x, y in zip(a.blocks.parameters(), b.blocks.parameters(), strict=True))

    parent = plan("smoke", "angle,compass")
    early = finetune(plan_finetuning(parent, "angle", settings="from_step=20"), tmp_path, progress=False)
    trained = pretrain(parent, tmp_path)
    assert same(early.model(0), trained.model(20)) and not same(early.model(0), trained.model())

    first = plan_finetuning(parent, "area", settings="new_cities=0")
    second = plan_finetuning(first, "compass")
    run = finetune(second, tmp_path, progress=False)
    assert same(run.model(0), finetune(first, tmp_path).model())
    assert transfer(run).task.tolist() == ["area", "angle", "compass"]
    assert plan_finetuning(finetune(first, tmp_path), "compass").name == second.name
