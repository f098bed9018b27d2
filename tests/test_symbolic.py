"""What permutations and integers share: the text, the networks and the runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from processes import ROOT

from worldreps.errors import InputError
from worldreps.experiment import carry_out
from worldreps.integers.world import INTEGERS
from worldreps.permutations.world import PERMUTATIONS
from worldreps.store import Run
from worldreps.study import _plan_all
from worldreps.symbolic._learning import batches, loss, to_batch
from worldreps.symbolic.config import Config
from worldreps.symbolic.model import Network
from worldreps.symbolic.questions import Question, draw, specimens
from worldreps.symbolic.runs import SymbolicRun, few_shot, plan, plan_lessons, pretrain
from worldreps.symbolic.text import Text

CPU = torch.device("cpu")


def test_the_transformer_is_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ours = Network(Config(layers=2, width=16, heads=4, mlp=24, context=12), 30).eval()
    for weight in ours.parameters():
        weight.data.normal_(0, 0.3)
    shape = dict(vocab_size=30, n_positions=12, n_embd=16, n_layer=2, n_head=4, n_inner=24)
    theirs = GPT2LMHeadModel(GPT2Config(**shape, activation_function="gelu")).eval()
    pairs = [(theirs.transformer.wte, ours.embedding), (theirs.transformer.wpe, ours.positions)]
    pairs.append((theirs.transformer.ln_f, ours.norm))
    for a, b in zip(theirs.transformer.h, ours.blocks):
        pairs += [(a.ln_1, b.mix_norm), (a.ln_2, b.mlp_norm)]
        linear = {a.attn.c_attn: [b.mix.q, b.mix.k, b.mix.v], a.attn.c_proj: [b.mix.o]}
        for target, parts in (linear | {a.mlp.c_fc: [b.up], a.mlp.c_proj: [b.down]}).items():
            target.weight.data = torch.cat([part.weight for part in parts]).T
            target.bias.data = torch.cat([part.bias for part in parts])
    for target, source in pairs:
        target.load_state_dict(source.state_dict())
    tokens = torch.randint(30, (5, 12), generator=torch.Generator().manual_seed(0))
    assert torch.allclose(ours(tokens), theirs(tokens).logits, atol=1e-5)


@pytest.mark.parametrize("model", ["transformer", "mlp"])
def test_the_quick_loss_is_the_plain_one_and_every_site_can_be_edited(model):
    config = INTEGERS.recipes("smoke", {"model": model, "layers": 2})[0]
    text = Text(config, INTEGERS.tasks)
    questions = draw(INTEGERS, config, "parity", 80) + draw(INTEGERS, config, "sort", 20)
    network, (tokens, weights) = Network(config, len(text.vocabulary)), to_batch(text, questions, CPU)
    logits = network(tokens)
    each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    assert torch.allclose(loss(network, (tokens, weights)), (each * weights[:, 1:]).sum(1).mean())
    assert not any(torch.equal(network(tokens, {site: torch.zeros_like}), logits) for site in network.sites)


@pytest.mark.parametrize("world", [PERMUTATIONS, INTEGERS], ids=lambda world: world.name)
@pytest.mark.parametrize("preset", ["laptop", "paper"])
def test_every_task_fits_the_context_reads_in_one_way_and_trains_on_no_probed_object(world, preset):
    config = world.recipes(preset, "probe_rows=500")[0]
    text, probed, seen = Text(config, world.tasks), set(specimens(world, config)), {}
    for task in world.tasks:
        questions = draw(world, config, task, 150)
        assert task in world.memorised or not probed & {question.subject for question in questions}
        questions += draw(world, config, task, 40, sizes=[config.longest if task == "sort" else config.longest_test])
        text.encode(questions)
        assert all(seen.setdefault(tuple(text.prompt(question)), question) == question for question in questions)


def test_tasks_share_the_batches_equally():
    config, tasks = PERMUTATIONS.recipes("smoke", "batch=4096")[0], ["des", "fix", "cyc", "lis"]
    tokens, text = next(batches(PERMUTATIONS, config, tasks, 0, CPU, 0))[0], Text(config, PERMUTATIONS.tasks)
    assert [int((tokens == text.token_of(task)).sum()) for task in tasks] == 4 * [1024]


def test_accuracy_is_that_of_greedy_replies_and_states_ignore_padding():
    job = plan(INTEGERS, "smoke", "successor,parity", settings="steps=150 batch=32 lr=0.01 width=32")
    run = pretrain(job, progress=False)
    questions = [q for task in job.tasks for q in draw(INTEGERS, job.config, task, 30)]
    right = [run.reply(question) == " ".join(str(question.answer[0])) for question in questions]
    assert 0.2 < np.mean(right) < 1 and run.accuracy(questions) == pytest.approx(np.mean(right))
    for site in "final", "heads.1":
        alone, padded = (run.states(INTEGERS, objects, site) for objects in ([(7,)], [(7,), (123,)]))
        assert padded.shape == (2, 32) and np.allclose(alone[0], padded[0], atol=1e-5)


def test_a_run_with_dropout_resumes_exactly(tmp_path, monkeypatch):
    job = plan(PERMUTATIONS, "smoke", "des", settings="dropout=0.2 checkpoints=2")

    def stop(step, model, measures):
        if step == job.config.steps:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        carry_out(job, progress=False, callbacks=stop)
    assert (job.folder() / "resume.safetensors").exists()
    resumed, whole = (pretrain(job, store, progress=False).model().state_dict() for store in (None, tmp_path / "b"))
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


def test_a_name_follows_what_decides_the_result_and_nothing_else():
    def job(settings="", world=PERMUTATIONS, tasks="des,fix"):
        return plan(world, "smoke", tasks, settings=settings)

    edited = replace(PERMUTATIONS, tasks={**PERMUTATIONS.tasks, "des": PERMUTATIONS.tasks["pk"]})
    assert job().name == job("finetune.lr=1 probe_rows=200").name == job(tasks="fix, des").name
    assert len({job().name, job("lr=1").name, job("hold_out=3").name, job(world=edited).name}) == 4
    lessons = [plan_lessons(job(), "pk"), plan_lessons(job(), "pk", True), plan_lessons(job("finetune.lr=1"), "pk")]
    assert len({lesson.name for lesson in lessons}) == 3


def test_a_lesson_keeps_the_checkpoint_that_validation_picks_and_scratch_is_untrained():
    parent = plan(INTEGERS, "smoke", "successor", settings="finetune.second_lr=30 finetune.repeats=1 steps=60")
    taught, scratch = (few_shot(plan_lessons(parent, "predecessor", flag)) for flag in (False, True))
    assert scratch.step.tolist() == [3, 0] and taught.step[1] == 0  # a ruinous rate leaves the first checkpoint best
    assert taught.accuracy[1] == taught.before[1]


@pytest.mark.parametrize(
    ("world", "preset", "tasks", "settings", "cause"),
    [
        (PERMUTATIONS, "demo", "des", "", "preset of permutations"),
        (PERMUTATIONS, "smoke", "dess", "", "Did you mean 'des'"),
        (PERMUTATIONS, "smoke", ",", "", "no tasks"),
        (PERMUTATIONS, "smoke", "des", "longest=5 shortest=3", "at least 6"),
        (PERMUTATIONS, "smoke", "des", "longest_test=18", "context=20"),
        (PERMUTATIONS, "smoke", "des", "base=4", "ambiguous"),
        (PERMUTATIONS, "smoke", "des", "finetune.shot=4", "Did you mean 'shots'"),
        (INTEGERS, "smoke", "add", "longest_test=40", "sizes 1 to 18"),
        (INTEGERS, "smoke", "add", "heads=5", "heads=5"),
    ],
)
def test_bad_plans_are_refused(world, preset, tasks, settings, cause):
    with pytest.raises(InputError, match=cause):
        plan(world, preset, tasks, settings=settings)


def test_a_stored_run_opens_whole_and_only_as_its_own_kind():
    run = SymbolicRun(ROOT / "tests/data/symbolic-format-1")
    assert run.curves.step.tolist() == [0, 100] and run.reply(Question("parity", 3, (123,))) == "1"
    assert run.reply(Question("parity", 2, (48,))) == "0" and run.states(INTEGERS, [(5,)], step=0).shape == (1, 8)
    assert len(draw(INTEGERS, run.config, "list-sum", 3)) == 3  # it needs settings that only integers have
    with pytest.raises(InputError, match="tuple of whole numbers"):
        run.states(INTEGERS, [1, 2])
    with pytest.raises(InputError, match="kind 'symbolic'"):
        Run(run.folder)
    with pytest.raises(InputError, match="kind 'cities'"):
        SymbolicRun(ROOT / "tests/data/run-format-1")


def test_all_means_the_studies_that_have_the_preset_and_the_settings(capsys):
    kept = {results.study.name.split("-")[0] for results in _plan_all("smoke", "0", "probe_rows=120")}
    assert kept == {"permutations", "integers"}
    assert "Leaving out pretraining. Unknown field 'probe_rows'" in capsys.readouterr().err
    with pytest.raises(InputError, match="steps=0"):
        _plan_all("smoke", "0", "steps=0")
