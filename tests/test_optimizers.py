import numpy as np
import pytest
import torch
from scipy.linalg import eigh, qr
from transformers import get_linear_schedule_with_warmup

from worldreps.config import Recipe
from worldreps.model import Architecture, Decoder
from worldreps.training._optimizers import Muon, Soap, make_optimizers, rate

RECIPE = Recipe(lr=0.01, weight_decay=0.1, beta2=0.99)


def follow(make_optimizer, gradients):
    """Where a stack of matrices that start as ones ends, given (steps, matrices, rows, columns) gradients."""
    weights = [torch.ones(gradients.shape[2:], requires_grad=True) for _ in gradients[0]]
    optimizer = make_optimizer(weights)
    for step in gradients:
        for weight, gradient in zip(weights, step):
            weight.grad = gradient.clone()
        optimizer.step()
    return torch.stack(weights).detach()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_agrees_with_pytorchs_to_the_precision_of_its_bfloat16(shape):
    gradients = noise(10, 2, *shape)
    ours = follow(lambda w: Muon(w, RECIPE), gradients)
    theirs = follow(lambda w: torch.optim.Muon(w, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"), gradients)
    assert (ours - theirs).norm() < 0.03 * (theirs - 0.99).norm()


def soap_by_the_book(gradients, lr=0.01, decay=0.1, beta1=0.95, beta2=0.99):
    """One matrix in float64, with the momentum kept in the matrix's own axes as in the paper's algorithm."""
    first, *rest = gradients.double().numpy()
    weight, mean, square = np.full_like(first, 1 - lr * decay), 0, 0
    moments = [(1 - beta2) * first @ first.T, (1 - beta2) * first.T @ first]
    axes = [eigh(moment)[1][:, ::-1] for moment in moments]
    for t, g in enumerate(rest, 1):
        mean = beta1 * mean + (1 - beta1) * g
        square = beta2 * square + (1 - beta2) * (axes[0].T @ g @ axes[1]) ** 2
        adam = axes[0].T @ mean @ axes[1] / (1 - beta1**t) / np.sqrt(square / (1 - beta2**t))
        weight = weight * (1 - lr * decay) - lr * axes[0] @ adam @ axes[1].T
        moments = [beta2 * moment + (1 - beta2) * x @ x.T for moment, x in zip(moments, (g, g.T))]
        for side in (0, 1) if t < 10 or t % 10 == 0 else ():
            order = np.argsort(-np.diag(axes[side].T @ moments[side] @ axes[side]))
            square, axes[side] = square.take(order, side), qr(moments[side] @ axes[side][:, order])[0]
    return weight


@pytest.mark.parametrize("shape", [(5, 5), (5, 6), (6, 5)])
def test_soap_agrees_with_a_plain_twin(shape):
    gradients = noise(25, 3, *shape)
    ours = follow(lambda w: Soap(w, RECIPE), gradients)
    assert np.allclose(ours, [soap_by_the_book(gradients[:, i]) for i in range(3)], atol=1e-4)


@pytest.mark.parametrize("optimizer", [Muon, Soap])
def test_a_gradient_of_zero_only_decays(optimizer):
    assert torch.allclose(follow(lambda w: optimizer(w, RECIPE), torch.zeros(12, 1, 4, 6)), torch.tensor(0.999**12))


def test_the_papers_schedule_is_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    (theirs,) = get_linear_schedule_with_warmup(optimizer, 50, 1000).lr_lambdas
    ours = [rate(step, Recipe(steps=1000)) for step in range(1000)]
    assert ours[50:] == pytest.approx([theirs(step) for step in range(50, 1000)])
    assert ours[:50] == pytest.approx([theirs(step) for step in range(50)], abs=0.02)  # ours does not waste step 0


@pytest.mark.parametrize("name", ["adamw", "muon", "soap"])
def test_every_trainable_weight_has_one_optimizer(name):
    model = Decoder(Architecture(layers=2))
    model.blocks[1].requires_grad_(False)
    covered = [
        id(w) for o in make_optimizers(model, Recipe(optimizer=name)) for g in o.param_groups for w in g["params"]
    ]
    assert sorted(covered) == sorted(id(weight) for weight in model.parameters() if weight.requires_grad)
