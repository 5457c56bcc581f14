"""What an old torch lacks, found by trying it."""

import pytest
import torch


def needs(what, attempt):
    try:
        attempt()
    except (AttributeError, RuntimeError):
        return pytest.mark.skip(reason=f"this torch has no {what}")
    return pytest.mark.skipif(False, reason="")


def _fp8_matmul():
    a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
    torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


def _grouped_matmul():
    torch._grouped_mm(torch.ones(16, 16), torch.ones(1, 16, 16), torch.tensor([16], dtype=torch.int32))


needs_fp8_matmul = needs("FP8 matmul for the CPU", _fp8_matmul)
needs_grouped_matmul = needs("grouped matmul for the CPU", _grouped_matmul)
WATCHES_COMPILED = hasattr(torch.utils._python_dispatch, "set_is_in_mode_without_ignore_compile_internals")
needs_to_watch_compiled = pytest.mark.skipif(not WATCHES_COMPILED, reason="see test_old_torch.py")


class _Orthogonalising(torch.optim.SGD):
    """Multiplies matrices in its step, as Muon does."""

    def step(self, closure=None):
        loss = super().step(closure)
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.grad @ weight.grad.T
        return loss


Orthogonalising = getattr(torch.optim, "Muon", _Orthogonalising)
