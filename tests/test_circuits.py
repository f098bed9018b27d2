"""The attention pattern, ablation and patching, and the model's variants."""

import numpy as np
import pytest
import torch
from torch import nn

from worldreps.circuits import ablate_heads, patch_sites, plot_parts
from worldreps.data import draw
from worldreps.errors import InputError
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.model import Architecture, Decoder
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain
from worldreps.qwen2 import to_qwen2
from worldreps.store import list_runs
from worldreps.study import Study, sweep
from worldreps.task import TASKS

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
