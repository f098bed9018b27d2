"""The loop and its optimisers, on networks that are not ours."""

import platform
import sys
import weakref
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch
from processes import call
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from worldreps.config import BaseRecipe
from worldreps.training import Stepper, train
from worldreps.training._graphs import _Recorder
from worldreps.training._optimizers import make_optimizers


class Tied(nn.Module):
    """With tied weights, dropout, running statistics, and a buffer that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.gru = nn.Embedding(9, 8), nn.Embedding(5, 8), nn.GRU(8, 8, batch_first=True)
        self.mix, self.norm, self.drop = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 9)
        self.head.weight = self.tokens.weight
        self.register_buffer("turn", torch.randn(8, 8).T)

    def forward(self, tokens):
        x = self.gru(self.tokens(tokens) + self.places.weight)[0] @ self.turn
        return self.head(self.hidden(self.drop(self.norm(self.mix(x.mT)).mT)))


def wrapped(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({"network": Tied()})


def batches(start):
    return (torch.randint(9, (4, 5), generator=torch.Generator().manual_seed(step)) for step in count(start))


def loss(model, tokens):
    return F.cross_entropy(model["network"](tokens).mT, tokens.roll(1, 1))


@pytest.mark.parametrize(("optimizer", "seed"), [("adamw", None), ("soap", None), ("muon", 7)])
def test_tied_weights_buffers_and_dropout_resume_bit_for_bit(tmp_path, optimizer, seed):
    def cut(step):
        if step == 8:
            raise KeyboardInterrupt
        return {}

    def fit(model, name, *callbacks):
        recipe = BaseRecipe(steps=12, checkpoints=3, optimizer=optimizer, lr=0.01, warmup=0)
        train(model, loss, batches, recipe, tmp_path / name, callbacks, False, dropout_seed=seed)
        return model.state_dict()

    whole = fit(wrapped(), "whole")
    with pytest.raises(KeyboardInterrupt):
        fit(wrapped(), "cut", cut)
    model, before = wrapped(seed=1), torch.get_rng_state()
    torch.testing.assert_close(fit(model, "cut"), whole, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before) and whole["network.norm.num_batches_tracked"] == 12

    (loaded := wrapped(seed=2)).load_state_dict(load_file(tmp_path / "cut/weights/00000012.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), whole, rtol=0, atol=0)
    assert loaded["network"].head.weight is loaded["network"].tokens.weight


@pytest.mark.parametrize("tied", [True, False])
def test_soap_takes_the_hidden_matrices_of_any_network(tied):
    model = wrapped()
    if not tied:
        model["network"].head.weight = nn.Parameter(torch.zeros(9, 8))
    names = {weight: name.removeprefix("network.") for name, weight in model.named_parameters()}
    adamw, soap = make_optimizers(model, BaseRecipe(optimizer="soap", lr=1, embedding_lr=4))
    embeddings, matrices, _, *hidden = ([names[w] for w in g["params"]] for g in adamw.param_groups + soap.param_groups)
    assert embeddings == ["tokens.weight", "places.weight"] and adamw.param_groups[0]["lr"] == 4
    assert matrices == ["mix.weight", *([] if tied else ["head.weight"])]
    assert hidden == [["gru.weight_ih_l0", "gru.weight_hh_l0"], ["hidden.weight"]]


@pytest.mark.parametrize("members", [3, nn.ModuleList(), nn.Buffer(torch.arange(4))])
def test_an_attribute_called_members_does_not_make_a_stack(members):
    def trained(**attributes):
        torch.manual_seed(0)
        model = nn.Linear(3, 4, bias=False)
        for name, value in attributes.items():
            setattr(model, name, value)
        stepper = Stepper(model, lambda f, x: f(x).square().sum(), BaseRecipe(lr=0.1, warmup=0, clip=0.01))
        for step in range(5):
            stepper(step, torch.randn(2, 3))
        return model.weight

    assert torch.equal(trained(members=members), trained())


def test_an_earlier_graph_is_freed_before_the_next_is_recorded(monkeypatch):
    cuda, alive = MagicMock(), []
    monkeypatch.setattr("worldreps.training._graphs.torch", MagicMock(cuda=cuda))
    earlier = _Recorder(list)
    earlier.function, remains = earlier.__call__, weakref.ref(earlier)  # a cycle, as a stepper and its replay are
    recorder = _Recorder(lambda: alive.append(remains() is not None))
    for _ in range(3):
        recorder()
    del earlier
    recorder(), recorder()
    assert alive == [True, True, True, False] and cuda.graph.call_count == 1


AFTER_TRAINING = """
import ctypes, sys, torch
from worldreps.config import BaseRecipe
from worldreps.training import train

recipe = BaseRecipe(steps=1)
recipe.check_memory(3 * 10**7, 10**6)
train(torch.nn.Linear(1, 1), lambda f, x: f(x).sum(), lambda start: iter([torch.ones(1)]), recipe, None, progress=False)
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
top = libc.sbrk(0)
blocks = [libc.malloc(30 << 20) for _ in range(10)]
for block in blocks:
    libc.free(ctypes.c_void_p(block))
print(libc.sbrk(0) - top < 100 << 20, "distributed" in sys.modules)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="another allocator")
def test_after_training_freed_memory_still_goes_back_to_the_system_and_dask_is_not_imported():
    assert call(sys.executable, "-c", AFTER_TRAINING).split() == ["True", "False"]


TF32 = """
import torch
from worldreps.training._loop import tensor_cores

matmul = torch.backends.cuda.matmul
for chosen in "none", "ieee", "tf32":
    matmul.fp32_precision = chosen
    with tensor_cores(torch.device("cuda")):
        print(matmul.fp32_precision, end=">")
    print(matmul.fp32_precision)
"""


def test_tf32_is_allowed_for_a_step_whatever_the_user_has_set():
    assert call(sys.executable, "-c", TF32).split() == ["tf32>none", "tf32>ieee", "tf32>tf32"]
