"""The C code's products in each precision, and where it is loaded from."""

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
needs_avx2 = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="no AVX2")
ROUNDED = [pytest.param("bfloat16", marks=needs_bfloat16), pytest.param("int16", marks=needs_avx2)]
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


def through_a_layer(library, rows, x, w, bias, g):
    """Its outputs, and the gradients of its inputs, weights and biases. The last two are added to ones."""
    outputs, inputs = w.shape
    y, dx, dw, dbias = torch.zeros(rows, outputs), torch.zeros(rows, inputs), torch.ones_like(w), torch.ones_like(bias)
    room = torch.full([w.numel()], torch.nan), torch.full([rows * (inputs + outputs + 32)], torch.nan)
    _kernels.call(library.layer, rows, inputs, outputs, x, w, bias, g, y, dx, dw, dbias, *room)
    return y, dx, dw, dbias


def assert_a_layer_is_pytorchs(build, bfloat16, rows, inputs, outputs):
    """With its factors rounded as PyTorch rounds them, a product in bfloat16 has float32's accuracy."""
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows + 2, inputs), (outputs, inputs), (outputs,), (rows + 2, outputs)  # C must ignore the extra rows
    x, w, bias, g = (torch.randn(shape, generator=generator) for shape in shapes)
    for factor in x, w, g:
        factor.view(torch.int32).bitwise_or_(1)  # none is now a tie, which C rounds up and PyTorch to even
    y, dx, dw, dbias = through_a_layer(build(LAYER, BF16=int(bfloat16)), rows, x, w, bias, g)
    sums = 1 + g[:rows].sum(0)
    x, w, g = ((factor.bfloat16() if bfloat16 else factor).double() for factor in (x[:rows], w, g[:rows]))
    for ours, theirs in (y, x @ w.T + bias), (dx, g @ w), (dw, 1 + g.T @ x), (dbias, sums):
        assert (ours - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=needs_bfloat16)])
@given(rows=st.integers(1, 30), inputs=st.integers(1, 9), outputs=st.integers(1, 9))
def test_a_linear_layer_and_its_gradients_are_pytorchs(bfloat16, rows, inputs, outputs):
    assert_a_layer_is_pytorchs(_kernels.build, bfloat16, rows, 16 * inputs, 16 * outputs)


def assert_int16_errs_by_rounding_alone(build, rows, inputs, outputs, kind):
    """Each entry is within half a unit, which bounds a product's error by a share of its factors' lengths."""
    generator = torch.Generator().manual_seed(rows)
    x, w, g = (
        torch.randn(shape, generator=generator)
        for shape in ((rows + 2, inputs), (outputs, inputs), (rows + 2, outputs))
    )
    for factor in x, w, g:
        if kind == "parallel":  # which gives the largest sums
            factor.fill_(-3)
        elif kind == "sparse":  # the largest entries, and rows and columns of zeros
            factor *= factor > 2
        else:
            factor *= 10 ** torch.randint(-9, 6, (len(factor), 1), generator=generator).float()
    y, dx, dw, _ = through_a_layer(build(LAYER, INT16=1), rows, x, w, torch.zeros(outputs), g)
    x, w, g = x[:rows].double(), w.double(), g[:rows].double()
    for ours, a, b, start in (y, x, w.T, 0), (dx, g, w, 0), (dw, g.T, x, 1):
        bound = a.norm(dim=1)[:, None] * b.norm(dim=0) * (len(b) ** 0.5 / 30_000 + 1e-6)
        assert ((ours.double() - start - a @ b).abs() <= bound + 1e-7 * start).all(), "past the bound"


@needs_avx2
@pytest.mark.parametrize("kind", ["of all sizes", "parallel", "sparse"])
@given(rows=st.integers(1, 30), inputs=st.integers(1, 9), outputs=st.integers(1, 9))
def test_a_linear_layer_in_int16_never_overflows_and_errs_by_rounding_alone(kind, rows, inputs, outputs):
    assert_int16_errs_by_rounding_alone(_kernels.build, rows, 16 * inputs, 16 * outputs, kind)


@needs_avx2
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("factor", range(3))
def test_int16_does_not_turn_nan_or_infinity_into_a_number(factor, bad):
    x, w, g = factors = torch.ones(3, 16, 16)
    factors[factor, 0, 0] = bad
    found = through_a_layer(_kernels.build(LAYER, INT16=1), 16, x, w, torch.zeros(16), g)[:3]
    for ours, theirs in zip(found, (x @ w.T, g @ w, g.T @ x)):
        assert torch.equal(ours.isfinite(), theirs.isfinite())


@pytest.mark.parametrize("precision", ROUNDED)
@given(rows=st.integers(1, 40), length=st.integers(2, 20), seed=st.integers(0, 10**6))
@settings(max_examples=20)
def test_the_fused_loss_in_16_bits_is_the_plain_one_but_for_rounding(precision, rows, length, seed):
    decoder, batch = worn(Decoder(SHAPE, seed, init_sd=0.05)), ragged(rows, length, 4, seed)
    rounded, plain = loss_in_c(decoder, batch, precision), plain_loss(decoder, batch)
    ours, theirs = gradients(rounded, decoder), gradients(plain, decoder)
    errors = [(ours[name] - gradient).norm() / (gradient.norm() + 1e-3) for name, gradient in theirs.items()]
    most = {"bfloat16": 0.05, "int16": 0.003}[precision]
    assert abs(rounded - plain) < most / 5 and most / 500 < max(errors) < most


@pytest.mark.parametrize("precision", ROUNDED)
@pytest.mark.parametrize("shape", [SHAPE, Architecture(40, 24, 16, 1, 16)])
def test_a_sound_kernel_in_16_bits_is_taken_however_large_the_weights(shape, precision):
    with warnings.catch_warnings(action="error"):
        assert choose_loss(Decoder(shape, init_sd=0.25), 12, precision=precision)[0].startswith("fused")


def sabotaged(monkeypatch, part, right, wrong):
    assert right in getattr(_kernels, part)
    monkeypatch.setattr(_kernels, part, getattr(_kernels, part).replace(right, wrong))
    return cache(_kernels.build.__wrapped__)


@needs_bfloat16
@pytest.mark.parametrize(
    "fault",
    [("_PAIRS", "(bits)a + 0x8000", "(bits)a"), ("_PAIRING", "i + 1 < m", "1"), ("_LINEAR", "(m + PAIRED) >>", "m >>")],
    ids=["cut and not rounded", "a row too many", "a row too few"],
)
def test_these_tests_catch_a_slightly_wrong_bfloat16_kernel(monkeypatch, fault):
    with pytest.raises(AssertionError, match="1e-4|0.0001"):
        assert_a_layer_is_pytorchs(sabotaged(monkeypatch, *fault), True, 5, 16, 32)


@needs_avx2
@pytest.mark.parametrize(
    "fault", [("_PAIRS", "30000", "50000"), ("_PAIRING", "i + 1 < m", "1")], ids=["an overflow", "a row too many"]
)
def test_these_tests_catch_a_slightly_wrong_int16_kernel(monkeypatch, fault):
    with pytest.raises(AssertionError, match="past the bound"):
        assert_int16_errs_by_rounding_alone(sabotaged(monkeypatch, *fault), 5, 16, 32, "parallel")


@pytest.mark.parametrize("precision", ROUNDED)
def test_a_broken_kernel_in_16_bits_does_not_train(monkeypatch, precision):
    build = sabotaged(monkeypatch, "_PANELS", "(vec)EVERY_LANE(FAR)", "ZERO")
    monkeypatch.setattr("worldreps.model._fused.build", build)
    assert choose_loss(Decoder(SHAPE), 12)[0] == "fused"
    with pytest.warns(UserWarning, match="differs from its fast path"):
        assert choose_loss(Decoder(SHAPE), 12, precision=precision) == ("plain", plain_loss)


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
