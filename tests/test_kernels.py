"""The C code's products in both precisions, and where it is loaded from."""

import ctypes
import shutil
import tempfile
import warnings
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_model import gradients, ragged, worn

import worldreps
from worldreps.model import Architecture, Decoder, _kernels
from worldreps.training._fast import choose_loss, loss_in_c
from worldreps.training._loss import plain_loss

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
needs_bfloat16 = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="no AVX-512 BF16")
SHAPE = Architecture(20, 2, 48, 6, 96)
LAYER = """
void layer(int64_t m, int64_t in, int64_t out, float *x, float *w, float *bias, float *g,
           float *y, float *dx, float *dw, float *dbias, float *panels, float *spare) {
    to_panels(panels, w, in, out, 1, in);
    linear(m, in, out, (rows){x, in}, panels, (rows){bias, 0}, (rows){y, out}, spare);
    to_panels(panels, w, out, in, in, 1);
    linear_back(m, in, out, (rows){x, in}, panels, (rows){g, out}, dw, dbias, (rows){dx, in}, spare);
}
"""


def assert_a_layer_is_pytorchs(build, bfloat16, rows, inputs, outputs):
    """With its factors rounded as PyTorch rounds them, a product in bfloat16 has float32's accuracy."""
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows + 2, inputs), (outputs, inputs), (outputs,), (rows + 2, outputs)  # C must ignore the extra rows
    x, w, bias, g = (torch.randn(shape, generator=generator) for shape in shapes)
    for factor in x, w, g:
        factor.view(torch.int32).bitwise_or_(1)  # none is now a tie, which C rounds up and PyTorch to even
    y, dx, dw, dbias = torch.zeros(rows, outputs), torch.zeros(rows, inputs), torch.ones_like(w), torch.ones_like(bias)
    room = torch.full([w.numel()], torch.nan), torch.full([rows * (inputs + outputs + 32)], torch.nan)
    _kernels.call(build(LAYER, BF16=int(bfloat16)).layer, rows, inputs, outputs, x, w, bias, g, y, dx, dw, dbias, *room)
    sums = 1 + g[:rows].sum(0)
    x, w, g = ((factor.bfloat16() if bfloat16 else factor).double() for factor in (x[:rows], w, g[:rows]))
    for ours, theirs in (y, x @ w.T + bias), (dx, g @ w), (dw, 1 + g.T @ x), (dbias, sums):
        assert (ours - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=needs_bfloat16)])
@given(rows=st.integers(1, 30), inputs=st.integers(1, 9), outputs=st.integers(1, 9))
def test_a_linear_layer_and_its_gradients_are_pytorchs(bfloat16, rows, inputs, outputs):
    assert_a_layer_is_pytorchs(_kernels.build, bfloat16, rows, 16 * inputs, 16 * outputs)


@needs_bfloat16
@given(rows=st.integers(1, 40), length=st.integers(2, 20), seed=st.integers(0, 10**6))
@settings(max_examples=20)
def test_the_fused_loss_in_bfloat16_is_the_plain_one_but_for_rounding(rows, length, seed):
    decoder, batch = worn(Decoder(SHAPE, seed, init_sd=0.05)), ragged(rows, length, 4, seed)
    with torch.autocast("cpu", torch.bfloat16):
        halved = loss_in_c(decoder, batch)
    plain = plain_loss(decoder, batch)
    assert abs(halved - plain) < 0.01
    ours, theirs = gradients(halved, decoder), gradients(plain, decoder)
    errors = [(ours[name] - gradient).norm() / (gradient.norm() + 1e-3) for name, gradient in theirs.items()]
    assert 1e-4 < max(errors) < 0.05


@needs_bfloat16
@pytest.mark.parametrize("shape", [SHAPE, Architecture(40, 24, 16, 1, 16)])
def test_a_sound_bfloat16_kernel_is_taken_however_large_the_weights(shape):
    with warnings.catch_warnings(action="error"):
        assert choose_loss(Decoder(shape, init_sd=0.25), 12, bfloat16=True)[0] == "fused"


def sabotaged(monkeypatch, part, right, wrong):
    assert right in getattr(_kernels, part)
    monkeypatch.setattr(_kernels, part, getattr(_kernels, part).replace(right, wrong))
    return cache(_kernels.build.__wrapped__)


@needs_bfloat16
@pytest.mark.parametrize(
    "fault",
    [("_PANELS", "(bits)a + 0x8000", "(bits)a"), ("_LINEAR", "(i + 1 < m)", "1"), ("_LINEAR", "(m + BF16) >>", "m >>")],
    ids=["cut and not rounded", "a row too many", "a row too few"],
)
def test_these_tests_catch_a_slightly_wrong_bfloat16_kernel(monkeypatch, fault):
    with pytest.raises(AssertionError, match="1e-4|0.0001"):
        assert_a_layer_is_pytorchs(sabotaged(monkeypatch, *fault), True, 5, 16, 32)


@needs_bfloat16
def test_a_broken_bfloat16_kernel_does_not_train(monkeypatch):
    build = sabotaged(monkeypatch, "_PANELS", "(vec)EVERY_LANE(FAR)", "ZERO")
    monkeypatch.setattr("worldreps.model._fused.build", build)
    assert choose_loss(Decoder(SHAPE), 12)[0] == "fused"
    with pytest.warns(UserWarning, match="differs from its fast path"):
        assert choose_loss(Decoder(SHAPE), 12, bfloat16=True) == ("plain", plain_loss)


@pytest.mark.parametrize("forbidden", ["temporary", "package"])
def test_code_is_loaded_from_whichever_folder_allows_it(tmp_path, monkeypatch, forbidden):
    def load(path, real=ctypes.CDLL):
        if path.startswith(str(tmp_path / forbidden)):
            raise OSError("failed to map segment from shared object")
        return real(path)

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(worldreps, "__file__", str(tmp_path / "package/__init__.py"))
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert _kernels.build.__wrapped__("int answer(void) { return 42; }").answer() == 42
