"""The forward products of bitsandbytes, at 2 x the activations' elements x the outputs, like any linear layer.

Its backward passes dequantise the weight and call torch's own matmul, which is counted as such.
"""

from __future__ import annotations

from mfu_monitor.flops.count import Executed
from mfu_monitor.flops.formulas.calls import NO_PRODUCTS, Call, Cost, formula

NO_PRODUCTS.append("bitsandbytes::*quant*")


@formula("bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit")
def _four_bit(call: Call) -> Cost:
    """The weight is only stored in 4 bits: the product is in the dtype of the activations, which come first."""
    # For a few rows its kernels do without the tensor cores.
    return Cost(2 * call.named["A"].numel() * call.named["shapeB"][0], executed=Executed(least=0.0))


@formula("bitsandbytes::int8_scaled_mm", "bitsandbytes::int8_mixed_scaled_mm")
@formula("bitsandbytes::int8_linear_matmul")
def _eight_bit(call: Call) -> Cost:
    """Both operands are int8, and the weight is [outputs, inputs]. The few outlier columns count as int8 too."""
    return Cost(2 * call.get("CA", "A").numel() * call.get("CB", "B").shape[0], precision="int8")
