"""`nnapi` beside TVM's `partition_for_nnapi`. Each difference has a reason, which docs/offload.md gives."""

import re

import pytest

from bringup.backends.tvm import import_relax
from tests.support.command import ROOT
from tests.targets.small_models import IMAGE, first_level, lowest_level, small_model

pytestmark = pytest.mark.toolchain

NO = None
CONV = f"{IMAGE}, float[4,4,2,2] W, float[4] B | y = Conv"
UNARY = "Floor Relu Sigmoid Tanh Abs Exp Log Neg Sqrt Softmax Transpose ReduceMean".split()
BINARY = "Add Mul Div Sub Pow Equal Greater GreaterOrEqual Less LessOrEqual".split()

# Both take each of these from the same feature level, or neither takes it.
SAME = [
    *(f"float[2,4] x | y = {op}(x)" for op in UNARY),
    *(f"float[2,4] a, float[4] b | y = {op}(a, b)" for op in BINARY),
    "float[4] x | y = Cast <to = 10> (x)",
    "float[2,3,4] a, float[2,4,5] b | y = MatMul(a, b)",
    f"{CONV}(x, W, B)",
    f"{IMAGE} | y = MaxPool <kernel_shape = [2,2]> (x)",
    f"{IMAGE}, float[4,4,2,2] W, float[4] B | c = Conv(x, W, B)  r = Relu(c)  y = Sub(r, c)",
    "float[4] x | y = Erf(x)",
    "float[4] x | y = Cos(x)",
]

# By reason: the lowest level at which `nnapi` takes a model, and the lowest at which TVM does.
DIFFERENT = {
    "Types": [
        (NO, 1, "double[4] x | y = Add(x, x)"),
        (NO, 3, "int64[4] x | y = Cast <to = 1> (x)"),
        (3, 1, "float16[4] x | y = Relu(x)"),
        (4, 1, "int32[4] x | y = Add(x, x)"),
    ],
    "Shapes": [
        (NO, 1, "float[1,1,1,1,2,2] x | y = Add(x, x)"),
        (NO, 1, "float[n,4] x | y = Relu(x)"),
        (NO, 6, "float[2,3,4] a, float[1,4,5] b | y = MatMul(a, b)"),
    ],
    "Attributes": [
        (3, 1, f"{CONV} <dilations = [2,2]> (x, W, B)"),
        (3, 1, f"{IMAGE}, float[4,2,2,2] W, float[4] B | y = Conv <group = 2> (x, W, B)"),
        (3, 1, "float[2,4] x | y = Softmax <axis = 0> (x)"),
        (NO, 1, f"{IMAGE} | y = MaxPool <kernel_shape = [2,2], dilations = [2,2]> (x)"),
        (NO, 1, f"{IMAGE} | y = MaxPool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1> (x)"),
    ],
    "Products": [
        (1, 6, "float[3,4] x, float[4,5] W | y = MatMul(x, W)"),
        (1, 6, "float[3,4] x, float[4,5] W, float[5] C | y = Gemm(x, W, C)"),
    ],
    "Bias": [(1, NO, f"{CONV}(x, W)")],
    "Import": [
        (3, NO, "float[4] a, float[4] b | y = Max(a, b)"),
        (3, NO, "float[4] a, float[4] b | y = Min(a, b)"),
        (1, 2, f"{IMAGE} | y = GlobalAveragePool(x)"),
        (4, 3, "float[4] x | y = Elu(x)"),
    ],
}

# One more reason: TVM has no pattern. Its table of levels lists the operation all the same.
NO_PATTERN = {
    "average_pool_2d": f"{IMAGE} | y = AveragePool <kernel_shape = [2,2]> (x)",
    "concatenation": "float[4] x | y = Concat <axis = 0> (x, x)",
    "depth_to_space": f"{IMAGE} | y = DepthToSpace <blocksize = 2> (x)",
    "space_to_depth": f"{IMAGE} | y = SpaceToDepth <blocksize = 2> (x)",
    "dequantize": "uint8[4] x, float S, uint8 Z | y = DequantizeLinear(x, S, Z)",
    "embedding_lookup": "float[5,2] x, int32[3] i | y = Gather(x, i)",
    "l2_pool_2d": f"{IMAGE} | y = LpPool <kernel_shape = [2,2], p = 2> (x)",
    "local_response_normalization": f"{IMAGE} | y = LRN <size = 3> (x)",
    "relu6": "float[4] x | float a = {0}, float b = {6} | y = Clip(x, a, b)",
    "reshape": "float[2,2] x | int64[1] s = {4} | y = Reshape(x, s)",
    "pad": "float[4] x, int64[2] P | y = Pad(x, P)",
    "squeeze": "float[4,1] x, int64[1] A | y = Squeeze(x, A)",
    "strided_slice": "float[8] x, int64[1] A | int64[1] b = {4} | y = Slice(x, A, b)",
    "argmax": "float[2,4] x | y = ArgMax(x)",
    "argmin": "float[2,4] x | y = ArgMin(x)",
    "gather": "float[5,2] x, int32[3] i | y = Gather <axis = 1> (x, i)",
    "logical_and": "bool[4] a, bool[4] b | y = And(a, b)",
    "logical_or": "bool[4] a, bool[4] b | y = Or(a, b)",
    "logical_not": "bool[4] x | y = Not(x)",
    "log_softmax": "float[2,4] x | y = LogSoftmax(x)",
    "prelu": "float[2,4] x, float[4] S | y = PRelu(x, S)",
    "quantize": "float[4] x, float S, uint8 Z | y = QuantizeLinear(x, S, Z)",
    "reduce_any": "bool[2,4] x | y = ReduceMax(x)",
    "reduce_max": "float[2,4] x | y = ReduceMax(x)",
    "reduce_min": "float[2,4] x | y = ReduceMin(x)",
    "reduce_prod": "float[2,4] x | y = ReduceProd(x)",
    "reduce_sum": "float[2,4] x | y = ReduceSum(x)",
    "select": "bool[4] c, float[4] a, float[4] b | y = Where(c, a, b)",
    "sin": "float[4] x | y = Sin(x)",
    "split": "float[4] x | a, b = Split <num_outputs = 2> (x)",
    "tile": "float[4] x | int64[1] r = {2} | y = Tile(x, r)",
    "topk_v2": "float[4] x, int64[1] K | y, i = TopK(x, K)",
    "transpose_conv_2d": f"{IMAGE}, float[4,2,2,2] W | y = ConvTranspose(x, W)",
    "hard_swish": "float[4] x | y = HardSwish(x)",
    "mirror_pad": 'float[4] x, int64[2] P | y = Pad <mode = "reflect"> (x, P)',
}


def lowest_level_in_tvm(line):
    """Return the lowest level at which no operator that reads an input is left outside TVM's partitions."""
    import tvm
    from tvm.relax.backend.contrib.nnapi import partition_for_nnapi

    module = import_relax(small_model(line))

    def takes(level):
        main = partition_for_nnapi(module, level)["main"]
        varying = set(main.params)
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            if varying.intersection(tvm.relax.analysis.free_vars(binding.value)):
                varying.add(binding.var)
                if isinstance(getattr(binding.value, "op", None), tvm.ir.Op):
                    return False
        return True

    return first_level(takes, 7)


@pytest.mark.parametrize("line", SAME)
def test_they_agree(line):
    assert lowest_level(line, "nnapi") == lowest_level_in_tvm(line)


@pytest.mark.parametrize(("ours", "theirs", "line"), [row for rows in DIFFERENT.values() for row in rows])
def test_they_differ_as_listed(ours, theirs, line):
    assert (lowest_level(line, "nnapi"), lowest_level_in_tvm(line)) == (ours, theirs)


@pytest.mark.parametrize(("operation", "line"), NO_PATTERN.items(), ids=NO_PATTERN)
def test_what_tvm_has_no_pattern_for_is_taken_at_the_level_in_its_table(operation, line):
    from tvm.relax.backend.contrib.nnapi import min_feature_level

    expected = min_feature_level(f"nnapi.{operation}")
    assert (lowest_level(line, "nnapi"), lowest_level_in_tvm(line)) == (expected, NO)


def test_the_docs_give_each_reason():
    section = (
        (ROOT / "docs/offload.md").read_text().partition("### `nnapi` beside TVM")[2].partition("\n#")[0]
    )
    assert re.findall(r"(?m)^\| (\w[\w ]*) \|", section) == ["Reason", "No pattern", *DIFFERENT]
