"""Our decoder against transformers, and each fast path against the plain model."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from worldreps.analysis import representations
from worldreps.config import Recipe
from worldreps.errors import InputError
from worldreps.job import plan
from worldreps.model import Architecture, Decoder, _decoder, _kernels
from worldreps.pretraining import Experiment
from worldreps.qwen2 import _qwen2_name, to_qwen2
from worldreps.training._fast import _can_compile, choose_loss, for_gpu, loss_in_c, tree_loss
from worldreps.training._loss import Batch, plain_loss

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
TINY = Architecture(vocabulary=20, layers=2, width=32, heads=2, mlp=24, rope_base=100)
TOKENS = torch.randint(4, 20, (5, 30), generator=torch.Generator().manual_seed(0))


def worn(decoder):
    """Move biases off 0 and gains off 1, where a mistake in either would not show."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in decoder.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return decoder


def gradients(loss, decoder):
    names, weights = zip(*decoder.named_parameters())
    return dict(zip(names, torch.autograd.grad(loss, weights)))


def assert_close(ours, theirs):
    """Within 1e-4 of the largest entry, weight by weight. One that should be 0 holds the others' rounding error."""
    rounding = 1e-6 * max(gradient.abs().max() for gradient in theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + rounding, name


@pytest.fixture(scope="module")
def paper():
    experiment = Experiment(plan("paper", settings="test_rows=1 device=cpu"))
    worn(experiment.model)
    return experiment


def test_the_paper_preset_has_the_papers_size(paper):
    assert sum(weight.numel() for weight in paper.model.parameters()) == 1_601_920
    assert paper.job.config.steps * paper.job.config.batch == 42_000_000
    assert all(abs(weight.std() - 0.1) < 0.003 for weight in paper.model.parameters() if weight.ndim == 2)


def test_logits_equal_qwen2s(paper):
    tokens = next(paper.batches(0)).tokens[:16]
    for decoder, rows in [(paper.model, tokens), (worn(Decoder(TINY)), TOKENS)]:
        assert (decoder(rows) - to_qwen2(decoder)(rows).logits).abs().max() < 1e-4


@pytest.mark.parametrize("kernels", [pytest.param(True, marks=needs_compiler), False])
def test_the_fast_loss_and_gradients_equal_qwen2s_on_the_papers_batch(paper, kernels):
    batch, twin = next(paper.batches(0)), to_qwen2(paper.model)
    path, loss = choose_loss(paper.model, 60, kernels)
    assert path == ("fused" if kernels else "tree")
    ours = loss(paper.model, batch)
    theirs = twin(batch.tokens, batch.tokens != 0, labels=batch.tokens.masked_fill(batch.tokens == 0, -100)).loss
    assert abs(ours - theirs) < 1e-4
    assert_close({_qwen2_name(n): g for n, g in gradients(ours, paper.model).items()}, gradients(theirs, twin))


def ragged(rows, length, letters, seed):
    """Few letters give repeated rows and long shared prefixes. Weights are 0 at random, even for a whole row."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(letters, (rows, length), generator=generator)
    weights = (torch.rand(rows, length, generator=generator) - 0.6).relu()
    weights[0, 1] = 1
    return Batch(tokens, weights)


any_batch = given(
    rows=st.integers(1, 12), length=st.integers(2, 20), letters=st.integers(1, 4), seed=st.integers(0, 10**6)
)


def assert_plain(loss, decoder, batch):
    fast, plain = loss(decoder, batch), plain_loss(decoder, batch)
    assert abs(fast - plain) < 1e-5
    assert_close(gradients(fast, decoder), gradients(plain, decoder))


@any_batch
@example(rows=1, length=2, letters=1, seed=3)  # one key to attend to, so the queries have no gradient
@settings(max_examples=50)
def test_the_tree_equals_the_plain_loss_on_any_batch(rows, length, letters, seed):
    assert_plain(tree_loss, worn(Decoder(Architecture(20, 2, 32, 8, 24), seed)), ragged(rows, length, letters, seed))


@needs_compiler
@pytest.mark.parametrize(
    ("shape", "threads"), [(Architecture(20, 2, 48, 6, 96), 1), (Architecture(20, 2, 16, 1, 16), 3)]
)
@any_batch
@example(rows=1, length=2, letters=1, seed=3)
@settings(max_examples=50)
def test_the_fused_loss_equals_the_plain_one_on_any_batch(shape, threads, rows, length, letters, seed):
    with patch("torch.get_num_threads", lambda: threads):
        assert_plain(loss_in_c, worn(Decoder(shape, seed)), ragged(rows, length, letters, seed))


@needs_compiler
def test_the_fused_loss_passes_on_nan_and_bears_extreme_values():
    decoder, batch = Decoder(Architecture(20, 2, 16, 1, 16)), ragged(5, 9, 3, 0)
    path, loss = choose_loss(decoder, 12)
    for layer in decoder.blocks[0].gate, decoder.blocks[0].q, decoder.head:
        layer.weight.data *= 1000
    assert path == "fused" and torch.isclose(loss(decoder, batch), plain_loss(decoder, batch), rtol=1e-3)
    decoder.blocks[0].k.bias.data[3] = torch.nan
    assert loss(decoder, batch).isnan()


def test_a_machine_with_no_compiler_still_trains(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("worldreps.model._fused.build", _kernels.build.__wrapped__)
    with pytest.warns(UserWarning, match="No working C compiler"):
        assert choose_loss(Decoder(Architecture(20, 2, 16, 1, 16)), 12)[0] == "tree"


def test_sizes_that_the_kernels_do_not_fit_use_pytorch():
    assert choose_loss(Decoder(Architecture(20, 1, 24, 2, 20)), 12)[0] == "tree"


def windowed(q, k, v, is_causal, attend=F.scaled_dot_product_attention):
    return attend(q, k, v, torch.ones(q.shape[2], k.shape[2], dtype=bool).tril().triu(-20))


def capped(self, tokens, forward=Decoder.forward):
    return 30 * torch.tanh(forward(self, tokens) / 30)


@pytest.mark.parametrize(
    "edit",
    [
        (_decoder, "rotate", lambda x, cos, sin: x),
        (_decoder, "F", SimpleNamespace(silu=F.silu, scaled_dot_product_attention=windowed)),
        (Decoder, "forward", capped),
    ],
)
def test_an_edited_model_is_trained_as_edited(monkeypatch, edit):
    monkeypatch.setattr(*edit)
    with pytest.warns(UserWarning, match="differs from its fast path"):
        assert choose_loss(Decoder(TINY, init_sd=0.05), 30) == ("plain", plain_loss)


def test_the_plain_model_can_be_asked_for():
    assert Experiment(plan("smoke", settings="tree=false")).loss is plain_loss


def test_a_failure_of_torch_compile_is_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **how: Mock(side_effect=RuntimeError("no compiler")))
    with pytest.warns(UserWarning, match="no compiler"):
        assert not _can_compile(torch.device("cpu"))


def test_a_loss_that_defeats_the_compiler_trains_as_it_is(monkeypatch):
    failing = Mock(side_effect=torch._dynamo.exc.InternalTorchDynamoError("cannot trace"))
    monkeypatch.setattr("worldreps.training._fast._can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function, **how: failing)
    loss = for_gpu(lambda model, batch: model + batch, Recipe(), torch.device("cpu"))[1]
    with pytest.warns(UserWarning, match="cannot trace"):
        assert (loss(1, 2), loss(3, 4), failing.call_count) == (3, 7, 1)


def test_bfloat16_does_not_round_the_loss_itself():
    decoder, batch = Decoder(TINY), Batch(TOKENS, torch.ones(TOKENS.shape))
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.cross_entropy(decoder(TOKENS[:, :-1]).float().mT, TOKENS[:, 1:])
        assert abs(plain_loss(decoder, batch) - expected) < 1e-5


def test_generation_equals_qwen2s():
    decoder = worn(Decoder(TINY, init_sd=0.3))
    theirs = to_qwen2(decoder).generate(TOKENS, do_sample=False, max_new_tokens=9, eos_token_id=None, pad_token_id=0)
    assert torch.equal(decoder.generate(TOKENS, 9), theirs[:, 30:])


def test_layer_l_is_the_stream_after_block_l(paper):
    """The authors were once off by one. transformers' last hidden state is normalised, so it is checked apart."""
    tokens = next(paper.batches(0)).tokens[:4, :12]
    hidden = to_qwen2(paper.model)(tokens, output_hidden_states=True).hidden_states
    ours = [torch.tensor(representations(paper.model, tokens.numpy(), layer)) for layer in range(7)]
    for layer in range(6):
        assert torch.allclose(ours[layer], torch.cat([hidden[layer][:, -2], hidden[layer][:, -1]], 1), atol=1e-3)
    assert torch.allclose(paper.model.norm(ours[6][:, 128:]), hidden[6][:, -1], atol=1e-3)
    assert (representations(paper.model, tokens.numpy(), paper.job.config.probe_layer) == ours[5].numpy()).all()


def test_every_site_can_be_edited():
    decoder = Decoder(TINY)
    assert all(not torch.allclose(decoder(TOKENS, {site: torch.zeros_like}), decoder(TOKENS)) for site in decoder.sites)
    with pytest.raises(InputError, match="Did you mean 'resid.1'"):
        decoder(TOKENS, {"resid1": torch.zeros_like})


def test_weighted_loss_equals_qwen2s():
    decoder, batch = worn(Decoder(TINY)), Batch(TOKENS, TOKENS % 3 / 2)
    surprise = F.cross_entropy(to_qwen2(decoder)(TOKENS).logits[:, :-1].mT, TOKENS[:, 1:], reduction="none")
    assert abs(plain_loss(decoder, batch) - (surprise * batch.weights[:, 1:]).sum() / batch.weights[:, 1:].sum()) < 1e-5


def test_an_edit_acts_at_every_step_of_generation_unless_it_is_kept_to_the_prompt():
    decoder, seen = Decoder(Architecture(layers=2, width=32, heads=2, mlp=32), init_sd=0.5), []
    edits = {"mlp.2": lambda x: seen.append(x.shape[1]) or torch.zeros_like(x)}
    written, once = decoder.generate(TOKENS, 4, edits), decoder.generate(TOKENS, 4, edits, prompt_only=True)
    assert seen == [30, 31, 32, 33, 30] and not torch.equal(written, once)
    decoder.blocks[1].down.weight.data.zero_()
    assert torch.equal(written, decoder.generate(TOKENS, 4))
