"""A network of the user's own: trained, resumed, stored, probed, taught and swept like ours."""

import sys
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
import torch
from processes import BIN, call
from test_training import arrays, interrupt
from torch import nn

from worldreps.analysis import streams
from worldreps.circuits import ablate_heads
from worldreps.errors import InputError
from worldreps.findings import Findings
from worldreps.finetuning import finetune, plan_finetuning, transfer
from worldreps.job import plan
from worldreps.pretraining import ask, pretrain
from worldreps.qwen2 import export
from worldreps.report import write_report
from worldreps.store import Run
from worldreps.study import STUDIES, sweep

QUICK, SCALE = "steps=12 checkpoints=3 test_rows=8 ", 1


class Gru(nn.Module):
    """With tied weights, dropout, and layers of two widths."""

    def __init__(self, vocabulary, config):
        super().__init__()
        self.embedding, self.drop = nn.Embedding(vocabulary, 8), nn.Dropout(0.1)
        self.layers = nn.ModuleList([nn.GRU(8, 12, batch_first=True), nn.GRU(12, 8, batch_first=True)])
        self.head = nn.Linear(8, vocabulary)
        self.head.weight = self.embedding.weight

    @cached_property
    def scale(self):
        return SCALE

    def forward(self, tokens):
        x = self.scale * self.drop(self.embedding(tokens))
        for layer in self.layers:
            x = layer(x)[0]
        return self.head(x)


def mixing(mix):
    """A network that lists no layers, and passes its embedded tokens through `mix`."""

    class Mixing(nn.Module):
        def __init__(self, vocabulary, config):
            super().__init__()
            self.embedding, self.norm = nn.Embedding(vocabulary, 8), nn.BatchNorm1d(8)
            self.head = nn.Linear(8, vocabulary, bias=False)
            nn.init.zeros_(self.head.weight)  # which hides any leak until it has been trained

        def forward(self, tokens):
            return self.head(mix(self, self.embedding(tokens)))

    return Mixing


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = plan("smoke", "angle,compass", settings=QUICK, model=Gru)
    return job, pretrain(job, tmp_path_factory.mktemp("runs"), progress=False)


def test_it_is_stored_with_its_tied_weights_and_probed_by_layer(trained, tmp_path, no_panels):
    job, run = trained
    model = run.model()
    assert run.curves.test_loss.iloc[-1] < run.curves.test_loss[0] and (run.layer, run.layers) == (2, 2)
    assert model.network.head.weight is model.network.embedding.weight
    assert job.tests[0].score(ask(model, run.tokenizer, job.tests[0])) == run.metrics["scores"]["angle"]
    by_hand = model.network.layers[0](model.network.embedding(torch.tensor(run.prompts)))[0][:, -2:].detach()
    assert np.allclose(streams(model, run.prompts)[1], by_hand, atol=1e-6)
    assert "A Gru was trained" in write_report(run, tmp_path).read_text("utf-8") and "--model FILE:Gru" in job.command


def test_it_resumes_bit_for_bit(trained, tmp_path):
    job, run = trained
    interrupt(job, tmp_path, 8)
    assert arrays(pretrain(job, tmp_path).folder) == arrays(run.folder)


def test_its_source_names_it_and_a_job_keeps_the_source_that_it_was_planned_with(trained, tmp_path, monkeypatch):
    job, run = trained
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2)
    assert plan("smoke", "angle,compass", settings=QUICK, model=Gru).name != job.name
    assert arrays(pretrain(job, tmp_path).folder) == arrays(run.folder)
    with pytest.raises(InputError, match="not the one that"):
        Run(run.folder, Gru).model()


def test_a_stored_run_opens_without_its_source(trained):
    run, bare = trained[1], Run(trained[1].folder)
    assert bare.curves.equals(run.curves) and np.array_equal(bare.representations(4), run.representations(4))
    for attempt in bare.model, lambda: plan_finetuning(bare, "angle"):
        with pytest.raises(InputError, match="model=Gru"):
            attempt()
    assert Run(run.folder, Gru).model().sites == ["resid.0", "resid.1", "resid.2"]


@pytest.mark.parametrize("text", ["compact", "city"])
def test_it_is_taught_atlantis_from_where_its_parent_ended(text):
    parent = plan("smoke", "angle,compass", settings=QUICK + f"text={text}", model=Gru)
    run = finetune(plan_finetuning(parent, "angle"), progress=False)
    old, new = pretrain(parent), run.model(0).network.embedding.weight
    rows = [run.tokenizer.vocabulary.index(word) for word in old.tokenizer.vocabulary]
    assert torch.equal(new[rows], old.model().network.embedding.weight) and len(new) - len(rows) == 12 * (
        text == "city"
    )
    assert transfer(run).taught.tolist() == [True, False]


def test_a_network_that_lists_no_layers_is_read_at_the_input_of_its_last_linear_one():
    run = pretrain(plan("smoke", "angle", settings=QUICK, model=mixing(lambda self, x: x.cumsum(1))), progress=False)
    sums = run.model().network.embedding(torch.tensor(run.prompts)).cumsum(1)[:, -2:]
    assert np.allclose(run.representations(), sums.flatten(1).detach())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (mixing(lambda self, x: x + x.mean(1, keepdim=True)), "see later ones"),
        (mixing(lambda self, x: x + x.roll(-1, 1)), "see later ones"),
        (mixing(lambda self, x: self.norm(x.mT).mT), "see later ones"),
        (mixing(lambda self, x: x[:, -1]), "must return logits of shape"),
        (mixing(lambda self, x: x.no_such_method()), "failed with AttributeError"),
        (nn.Linear(2, 2), "the class itself"),
        ("nowhere.py:Gru", "no file nowhere.py"),
    ],
)
def test_a_network_that_cheats_or_cannot_work_is_refused(model, cause):
    with pytest.raises(InputError, match=cause):
        plan("smoke", "angle", model=model)


def test_what_needs_our_decoder_says_so(trained, tmp_path):
    job, run = trained
    for attempt in [
        lambda: export(run, tmp_path / "out"),
        lambda: export(Run(run.folder), tmp_path / "out"),
        lambda: ablate_heads(run.model(), run.tokenizer, job.tests[0]),
        lambda: plan_finetuning(job, "angle", settings="blocks=1"),
    ]:
        with pytest.raises(InputError, match="(?i)decoder"):
            attempt()
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_the_command_trains_one_from_a_file_in_a_world_from_a_file_and_records_how(tmp_path, coarse):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nfrom worldreps.world import made_up_world\nplaces = made_up_world('uniform', 40)\n"
        "class Sums(nn.Module):\n    def __init__(self, words, config):\n        super().__init__()\n"
        "        self.a, self.b = nn.Embedding(words, 8), nn.Linear(8, words)\n"
        "    def forward(self, tokens):\n        return self.b(self.a(tokens).cumsum(1))\n"
    )
    words = ["run", "--preset", "smoke", "--tasks", "angle", "--world", "mine.py:places", "--model", "mine.py:Sums"]
    out = call(BIN / "worldreps", *words, cwd=tmp_path)
    (folder,) = tmp_path.glob("runs/*-Sums-*")
    assert call(BIN / "worldreps", *Run(folder).record["command"].split()[1:], cwd=tmp_path) == out


@pytest.mark.full
def test_the_atlantis_study_can_be_swept_with_another_network_in_another_world(tmp_path, coarse):
    study = replace(STUDIES["atlantis"], model=Gru, world="ring", teach=["distance", "ahead"], settings=QUICK)
    verdicts = sweep(study, "smoke", 0, reports=tmp_path, workers=2)
    (folder,) = tmp_path.glob("atlantis/smoke-seeds-0-set-*")
    assert {path.stem for path in folder.glob("*.png")} == {"fig7", "fig8", "causal"}
    assert set(Findings(folder)["transfer"].tasks) == {"distance", "ahead"} and not Findings(folder).of_the_paper
    assert verdicts.claim.str.endswith("(a variation)").all()
