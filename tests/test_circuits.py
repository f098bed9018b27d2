"""The attention pattern, ablation and patching, and the model's variants."""

import numpy as np
import pytest
import torch
from torch import nn

from worldreps.circuits import ablate, ablate_heads, as_tokens, patch_sites, plot_parts, questions_from
from worldreps.data import draw
from worldreps.errors import InputError
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.model import Architecture, Decoder, Tapped
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain
from worldreps.qwen2 import to_qwen2
from worldreps.store import list_runs
from worldreps.study import Study, sweep
from worldreps.task import SURVEYS, TASKS

TOKENS = torch.arange(24).view(2, 12) ** 2 % 19


@pytest.fixture(scope="module")
def given():
    run = load("laptop")
    return run.model(), run.tokenizer, draw(run.world, TASKS["compass"], 12, split="test")


def test_the_pattern_is_that_of_transformers_and_can_be_edited():
    model = Decoder(Architecture(20, 2, 16, 2, 8), init_sd=0.5)
    logits, cache = model.run_with_cache(TOKENS)
    twin = to_qwen2(model)
    twin.set_attn_implementation("eager")
    for layer, theirs in enumerate(twin(TOKENS, output_attentions=True).attentions, 1):
        assert torch.allclose(cache[f"pattern.{layer}"], theirs, atol=1e-5)
    assert torch.allclose(logits, model(TOKENS), atol=1e-4)
    edited = model.run_with_cache(TOKENS, {"pattern.2": lambda pattern: torch.eye(12).expand_as(pattern)})[1]
    assert torch.allclose(edited["heads.2"], cache["v.2"]) and torch.equal(edited["resid.1"], cache["resid.1"])


@pytest.mark.parametrize("site", ["resid.0", "v.1", "pattern.1", "heads.2", "neurons.2"])
def test_an_edit_in_place_equals_one_that_returns_and_harms_nothing_else(site):
    def in_place(x):
        x[:, 1] = 0

    model = Decoder(Architecture(20, 2, 16, 2, 8), init_sd=0.5)
    plain = model.run_with_cache(TOKENS[:1])[1]
    expected = model.run_with_cache(TOKENS[:1], {site: lambda x: x.index_fill(1, torch.tensor(1), 0)})[1]
    for edit in in_place, lambda x: x[:, 1].zero_():
        logits, cache = model.run_with_cache(TOKENS[:1], {site: edit})
        logits.sum().backward()
        assert all(torch.equal(cache[name], expected[name]) for name in cache)
        assert not torch.equal(cache["resid.2"], plain["resid.2"])
    for edit, cause in [(lambda x: x[:, 99], "index 99"), (lambda x: torch.ones(7, 7), "must return")]:
        with pytest.raises(InputError, match=f"{site}, whose shape.*{cause}"):
            model(TOKENS, {site: edit})


def test_asking_with_an_edit_is_asking_a_model_that_was_changed_so(given):
    model, tokenizer, _ = given
    questions, cut = draw(load("laptop").world, TASKS["distance"], 12), load("laptop").model()
    nn.init.zeros_(cut.blocks[3].down.weight)
    edited = ask(model, tokenizer, questions, {"mlp.4": torch.zeros_like})
    assert edited == ask(cut, tokenizer, questions) != ask(model, tokenizer, questions)


def test_ablation_finds_a_head_that_was_cut_and_patching_has_every_part(given):
    model, tokenizer, questions = load("laptop").model(), *given[1:]
    model.blocks[1].o.weight.data[:, 16:24] = 0  # the third head
    rises = ablate_heads(model, tokenizer, questions).set_index(["layer", "head"]).rise
    assert len(rises) == 4 * 6 and rises.abs().idxmin() == (2, 2) and abs(rises[2, 2]) < 1e-5
    table = patch_sites(model, tokenizer, questions, "heads")
    assert len(table) == 4 * 6 * 12 and table.query("layer == 2 and head == 2").restored.abs().max() < 1e-5
    assert len(plot_parts(table).axes) == 2 * 4  # each with its colour bar


def test_patching_the_embedding_restores_only_at_the_swapped_city(given):
    restored = patch_sites(*given).query("layer == 0").set_index("position").restored
    assert np.allclose(restored.drop(range(2, 6)), 0, atol=1e-5) and restored[2:6].abs().min() > 1e-4
    with pytest.raises(InputError, match="equally many cities"):
        patch_sites(*given[:2], draw(given[2].world, TASKS["perimeter"], 8))


def test_ablation_finds_a_neuron_and_a_heads_values_that_were_cut(given):
    model, tokenizer, questions = load("laptop").model(), *given[1:]
    model.blocks[1].down.weight.data[:, 5] = 0
    model.blocks[1].v.weight.data[16:24] = 0  # the third head's values are now its bias
    for kind, unit, cut, units in ("neurons", "neuron", 5, range(3, 8)), ("v", "head", 2, None):
        table = ablate(model, tokenizer, questions, kind, layers=2, units=units)
        assert table[unit][table.rise.abs() < 2e-6].tolist() == [cut]
        assert plot_parts(table).axes[0].get_xlabel() == unit


def test_one_question_is_ablated_against_a_reference(given):
    model, tokenizer, questions = given
    alone = [ablate_heads(model, tokenizer, questions.subset([i]), reference=questions, layers=1) for i in range(12)]
    assert np.allclose(np.mean([table.rise for table in alone], 0), ablate_heads(*given, layers=1).rise, atol=1e-4)


def test_patching_a_chosen_pair_restores_only_where_the_two_differ(given):
    model, tokenizer, questions = given
    a, b, c = (questions.world.label(row) for row in questions.world.xy[:, 0].argsort()[[60, 0, -1]])
    true, other = (questions_from(questions.world, f"compass({a},{end})=") for end in (b, c))
    table = patch_sites(model, tokenizer, true, against=other, layers=0)
    assert np.allclose(table.restored.drop(range(7, 11)), 0, atol=1e-5) and table.restored.abs().max() > 0.05
    logits = model(as_tokens(tokenizer, f"compass({a},{c})="))[0, -1].log_softmax(0)
    assert table.loss[0] == pytest.approx(-logits[tokenizer.index[true.replies()[0]]].item(), abs=1e-4)


def test_text_reads_back_as_the_questions_that_wrote_it(given):
    for task in (task for task in [*TASKS.values(), *SURVEYS.values()] if not task.hidden):
        questions = draw(given[2].world, task, 6)
        lines = questions.subset(next(questions.by_size())[0]).lines()
        again = questions_from(questions.world, lines).lines()
        assert [line.rpartition("=")[0] for line in again] == [line.rpartition("=")[0] for line in lines]
        assert task.listed or again == lines


def test_what_is_undefined_is_refused(given):
    model, tokenizer, questions = given
    for call, cause in [
        (lambda: ablate_heads(model, tokenizer, questions.subset([3, 3])), "mean of one question"),
        (lambda: ablate_heads(*given, units=99), "no head 99"),
        (lambda: ablate(*given, "neurons", layers=0), "no layer 0"),
        (lambda: ablate(*given, reference=draw(questions.world, TASKS["angle"], 9)), "as many tokens"),
        (lambda: patch_sites(*given, against=questions), "nothing to restore"),
        (lambda: patch_sites(*given, against=questions.subset([0])), "one question for each"),
        (lambda: patch_sites(model, tokenizer, questions.lines()), "questions_from"),
        (lambda: model.run_with_cache("dist("), "as_tokens"),
        (lambda: questions_from(questions.world, "dist(Nowhere,c_1)="), "0 cities called 'Nowhere'"),
        (lambda: questions_from(questions.world, "dsit(a,b)="), "Did you mean 'dist'"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    untrained = load("laptop").model(0)
    for rows in [slice(None), *([row] for row in range(12))]:
        with pytest.raises(InputError, match="nothing to restore"):
            patch_sites(untrained, tokenizer, questions.subset(rows))


def test_another_network_is_patched_at_its_layers_and_has_no_heads(given):
    class Wrapped(Tapped):
        sites = "resid.0", "resid.1"

        def __init__(self):
            super().__init__()
            self.inner = given[0]

        def forward(self, tokens, edits=None):
            return self.inner(tokens, edits)

    assert np.allclose(
        patch_sites(Wrapped(), *given[1:]).restored, patch_sites(*given, layers=[0, 1]).restored, atol=1e-4
    )
    with pytest.raises(InputError, match="another network"):
        ablate_heads(Wrapped(), *given[1:])


@pytest.mark.parametrize("setting", ["positions=learned", "positions=none", "norm=layer", "feed_forward=plain"])
def test_a_variant_trains_on_the_plain_path_and_reopens(setting, recwarn):
    job = plan("smoke", "angle", settings=f"{setting} steps=10 checkpoints=1")
    run = pretrain(job, progress=False)
    assert job.name != plan("smoke", "angle", settings="steps=10 checkpoints=1").name and "edited" not in job.name
    assert run.record["attempts"][0]["path"] == "plain" and not [w for w in recwarn if "fast path" in str(w.message)]
    model = finetune(plan_finetuning(run, "angle"), progress=False).model()
    written = model.generate(TOKENS, 3)
    assert torch.equal(model(torch.cat([TOKENS, written], 1))[:, 11:-1].argmax(-1), written)
    with pytest.raises(InputError, match="Qwen2 has only"):
        to_qwen2(model)


@pytest.mark.parametrize(("positions", "blind"), [("none", True), ("learned", False), ("rotary", False)])
def test_one_block_with_no_positions_cannot_see_order(positions, blind):
    model = Decoder(Architecture(20, 1, 16, 2, 8, positions=positions), init_sd=0.5)
    assert torch.allclose(model(TOKENS)[:, -1], model(TOKENS[:, [*range(10, -1, -1), 11]])[:, -1], atol=1e-4) == blind


def test_a_grid_of_settings_gets_a_column_for_each(tmp_path):
    study = Study(
        "grid",
        ["angle"],
        "steps=2 checkpoints=1",
        preset="smoke",
        seeds=[0, 1],
        vary={"width": [16, 32], "norm": ["rms", "layer"]},
    )
    for seed, width, norm in np.ndindex(2, 2, 2):
        settings = f"{study.settings} width={study.vary['width'][width]} norm={study.vary['norm'][norm]}"
        pretrain(plan("smoke", "angle", seed, settings), progress=False)
    models = sweep(study, reports=tmp_path)
    assert (
        models.groupby(["width", "norm"]).size().tolist() == [2] * 4 and (tmp_path / "grid/smoke/overview.png").exists()
    )
    listed = list_runs().set_index("name")
    assert (
        listed.loc[models.run, ["width", "norm"]].to_numpy().tolist() == models[["width", "norm"]].to_numpy().tolist()
    )
    assert "layers" not in listed
    assert len(sweep(study, vary={"width": ["16"]}, reports=tmp_path)) == 2 and len(list(tmp_path.glob("grid/*"))) == 2


@pytest.mark.parametrize(
    ("vary", "said"),
    [
        ({"width": 32}, "list its values"),
        ({"widht": [32]}, "Did you mean 'width'"),
        ({"width": [32, "32"]}, "width=32 twice"),
        ({"tree": [True, False]}, "the very same run"),
        ({"lr": range(1, 10**9)}, "the limit is 1,000"),
    ],
)
def test_a_bad_grid_is_refused(vary, said):
    with pytest.raises(InputError, match=said):
        sweep("grid", "smoke", tasks=["angle"], vary=vary, dry_run=True)
