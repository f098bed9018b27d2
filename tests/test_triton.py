"""Our GPU kernels against the plain model: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import sys
from importlib.util import find_spec

import pytest
import torch
from processes import call

from worldreps._runs.stacking import plain_losses, stack
from worldreps.config import Recipe
from worldreps.model import Architecture, Decoder
from worldreps.training._fast import in_triton
from worldreps.training._loss import Batch, plain_loss

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="no Triton")
DEVICE, KIND, TOLERANCE = ("cuda", torch.bfloat16, 0.1) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-4)
CAN_RUN = DEVICE == "cuda" or "TRITON_INTERPRET" in os.environ


def untidy(shape, seed):
    """A decoder none of whose gains are 1, nor biases 0."""
    model, generator = Decoder(shape, seed), torch.Generator().manual_seed(seed)
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector.data += 0.2 * torch.randn(vector.shape, generator=generator)
    return model.to(DEVICE)


@pytest.mark.skipif(not CAN_RUN, reason="no CUDA device")
@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        (Architecture(layers=2), (2, 57)),  # the paper's, with its longest question
        (Architecture(20, 1, 32, 2, 64, rope_base=100, outputs=12), (3, 6)),
        (Architecture(64, 1, 64, 1, 128), (5, 17)),
        (Architecture(30, 2, 32, 1, 128), (2, 3, 34)),  # a stack of two
    ],
)
def test_the_kernels_give_the_plain_loss_and_gradients(shape, rows):
    from worldreps.training._triton import triton_loss

    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.outputs or shape.vocabulary, rows, generator=generator)
    batch = Batch(tokens.to(DEVICE), torch.randn(rows, generator=generator).clamp(0).to(DEVICE))
    model = untidy(shape, 0) if len(rows) == 2 else stack([untidy(shape, seed) for seed in (0, 1)])
    plain = plain_loss(model, batch) if len(rows) == 2 else plain_losses(untidy(shape, 2), model, batch)
    theirs, ours = (
        (loss, *torch.autograd.grad(loss.sum(), list(model.parameters())))
        for loss in (plain, triton_loss(model, batch, KIND))
    )
    assert ours[0].shape == plain.shape
    assert max(float(((a - b).norm() / a.norm()).detach()) for a, b in zip(theirs, ours)) < TOLERANCE


@pytest.mark.full
@pytest.mark.skipif(CAN_RUN, reason="the test above has run")
def test_they_do_so_in_the_interpreter():
    """Triton chooses it when it is imported, so this takes a new process."""
    test = f"{__file__}::{test_the_kernels_give_the_plain_loss_and_gradients.__name__}"
    assert "4 passed" in call(sys.executable, "-m", "pytest", test, env=os.environ | {"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (Architecture(width=96, heads=6), {}),
        (Architecture(norm="layer"), {}),
        (Architecture(), {"precision": "float32"}),
        (Architecture(), {"compile": False}),
    ],
)
def test_other_sizes_and_recipes_keep_the_plain_model(shape, settings):
    assert in_triton(Decoder(shape), 57, Recipe(**{"precision": "bfloat16"} | settings)) is None


def test_a_changed_model_is_not_trained_by_the_kernels(monkeypatch):
    monkeypatch.setattr("worldreps.training._fast._can_compile", lambda device: True)
    model, recipe = untidy(Architecture(layers=1), 0), Recipe(precision="bfloat16")
    assert DEVICE == "cpu" or in_triton(model, 57, recipe)
    model.blocks[0].down.register_forward_hook(lambda layer, given, result: 2 * result)
    with pytest.warns(UserWarning, match="the plain, slower one trains"):
        assert in_triton(model, 57, recipe) is None
