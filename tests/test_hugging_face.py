"""Our runs in `transformers`, and its models in our measures."""

import numpy as np
import pytest
import torch
from processes import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

from worldreps._runs.folders import read_json
from worldreps.data import draw
from worldreps.errors import InputError
from worldreps.job import plan
from worldreps.language_models import name_representations
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain
from worldreps.qwen2 import export, to_qwen2
from worldreps.task import define_task, get_task

EAST = define_task(cities=2, labels=["WEST", "EAST"], name="east")(lambda p: p[:, 1, 0] > p[:, 0, 0])


def assert_the_same_replies(run, folder, tasks):
    export(run, folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert read_json(folder / "config.json")["rope_theta"] == run.config.rope_base  # all that transformers 4 reads
    assert type(model).__name__ == "Qwen2ForCausalLM"
    for task in map(get_task, tasks):
        questions, ours = draw(run.world, task, 12), run.model()
        prompts = tokenizer([line.rpartition("=")[0] + "=" for line in questions.lines()], padding=True)
        prompts = prompts.convert_to_tensors("pt")
        most = read_json(folder / "worldreps.json")["max_new_tokens"][task.name]
        written = model.generate(**prompts, max_new_tokens=most)[:, prompts.input_ids.shape[1] :]
        replies = [reply.partition("<eos>")[0] for reply in tokenizer.batch_decode(written)]
        assert replies == [reply.rstrip("…") for reply in ask(ours, run.tokenizer, questions)]  # our mark of no end
        first = prompts.input_ids[:1, prompts.attention_mask[0].bool()]
        assert torch.allclose(model(first).logits[..., : ours.head.out_features], ours(first), atol=1e-3)


@pytest.mark.parametrize("name", ["demo", "laptop", "atlantis-angle"])
def test_a_shipped_model_answers_alike_in_transformers(name, tmp_path):
    assert_the_same_replies(load(name), tmp_path, load(name).metrics["baselines"])


@pytest.mark.parametrize("settings", ["text=paper pad_answers=false", "text=compact", "text=city"])
def test_so_does_each_kind_of_text_with_a_task_of_ones_own(settings, tmp_path):
    tasks = ["distance", "compass", "count", EAST]
    run = pretrain(plan("smoke", tasks, settings=f"{settings} steps=30 checkpoints=1"), progress=False)
    assert_the_same_replies(run, tmp_path / "model", tasks)


@pytest.mark.parametrize(
    ("name", "slips"),
    [("laptop", ["dsit({},{})=", "dist({}, {})=", "dist({}é,{})="]), ("demo", ["dist({}7,{})=", "dist({},c_99999)="])],
)
def test_a_misspelt_question_gets_no_answer(name, slips, tmp_path):
    run = load(name)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(export(run, tmp_path)),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    for slip in slips:
        with pytest.raises(IndexError):
            model(**tokenizer(slip.format(run.world.label(0), run.world.label(1)), return_tensors="pt"))
    with pytest.raises(InputError, match="no token for part"):
        name_representations(["Paris"], tmp_path)


@pytest.mark.parametrize(("name", "step", "wider"), [("demo", None, 8), ("demo", 0, 8), ("laptop", None, 0)])
def test_an_export_gives_our_probabilities_and_activations(name, step, wider, tmp_path):
    run = load(name)
    ours, theirs = run.model(step), AutoModelForCausalLM.from_pretrained(export(run, tmp_path, step))
    questions = draw(run.world, run.task("inside"), 50)
    tokens = torch.as_tensor(run.tokenizer.prompts(run.world, questions.task, questions.cities))
    (logits, cache), output = ours.run_with_cache(tokens), theirs(tokens, output_hidden_states=True)
    assert torch.allclose(output.logits.softmax(-1)[..., : logits.shape[-1]], logits.softmax(-1), atol=1e-4)
    assert theirs.config.hidden_size == run.config.width + wider
    assert torch.allclose(output.hidden_states[2][..., : run.config.width], cache["resid.2"], atol=1e-3)
    halved = theirs.bfloat16()(tokens).logits.float().softmax(-1)
    assert halved[..., logits.shape[-1] :].sum() < 1e-6


def test_another_network_is_not_exported():
    with pytest.raises(InputError, match="another network"):
        to_qwen2(torch.nn.GRU(4, 4))


def test_an_export_takes_any_checkpoint_and_replaces_nothing(tmp_path):
    run = load(ROOT / "tests/data/run-format-1")
    before = (export(run, tmp_path / "first", step=0) / "model.safetensors").read_bytes()
    assert (export(run, tmp_path / "last") / "model.safetensors").read_bytes() != before
    with pytest.raises(InputError, match="holds other files"):
        export(run, tmp_path / "first")
    assert (tmp_path / "first/model.safetensors").read_bytes() == before


def test_a_names_representation_is_the_state_at_its_last_token_whatever_else_is_read(tmp_path):
    run, names = load("laptop"), ["1865", "7", "4879", "42"]
    folder = export(run, tmp_path)
    states = name_representations(names, folder, "dist(c_{}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, name in enumerate(names):
        alone = model(**tokenizer(f"dist(c_{name}", return_tensors="pt"), output_hidden_states=True).hidden_states
        assert np.allclose(states[:, row], torch.stack(alone)[:, 0, -1].detach(), atol=1e-4)
    control, again = (name_representations(names, folder, "dist(c_{}", untrained=True) for _ in range(2))
    assert control.shape == states.shape and (control == again).all() and not np.allclose(control, states, atol=0.1)
    for words, cause in [((names, folder, "no gap"), "needs one"), (("Paris", folder), "a list of names")]:
        with pytest.raises(InputError, match=cause):
            name_representations(*words)
    with pytest.raises(InputError, match="Cannot load the model"):
        name_representations(names, ROOT / "tests")
