"""Fixed-width vectors for Numba kernels.

Numba's auto-vectoriser gives up on BM3D's short loops. These are LLVM's generic vectors, which it
lowers to whatever the machine has (AVX-512, AVX2, NEON). Loads and stores index the flat data of a
contiguous array and check no bounds.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from advsieve.ops.threads import compiled

WIDTH, ROW = 16, 8

# An intrinsic's first parameter is Numba's typing context, which callers do not pass.
intrinsic: Any = extending.intrinsic

# Fused multiply-adds are allowed; reordering is not, so results do not depend on how work is split.
kernel = compiled(error_model="numpy", fastmath={"contract"})
# These allocate nothing and are never called from Python, which spares reference counts and compile time.
_BARE: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
inlined: Any = njit(forceinline=True, error_model="numpy", fastmath={"contract"}, **_BARE)


class Lanes(types.Type):
    def __init__(self, dtype: types.Number, width: int) -> None:
        self.dtype, self.width = dtype, width
        self.is_float = dtype == types.float32
        self.llvm = ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(32), width)
        self.suffix = f"v{width}{'f32' if self.is_float else 'i32'}"
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def _call(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    )


def _spread(context: Any, builder: Any, value: Any, kind: types.Type, lanes: Lanes) -> Any:
    """A vector as it is, or a scalar copied to every lane."""
    if isinstance(kind, Lanes):
        return value
    scalar = context.cast(builder, value, kind, lanes.dtype)
    vector = builder.insert_element(ir.Constant(lanes.llvm, ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * lanes.width)


def _address(context: Any, builder: Any, kind: types.Array, array: Any, index: Any, lanes: Lanes) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), lanes.llvm.as_pointer())


def _loader(width: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        lanes = Lanes(array.dtype, width)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.load(_address(context, builder, array, values[0], values[1], lanes), align=4)

        return lanes(array, types.intp), generate

    return load


load = _loader(WIDTH)
load_row = _loader(ROW)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values[0], values[1], vector), align=4)

    return types.void(array, types.intp, vector), generate


def _elementwise(emit: Callable[[Any, Lanes, Any, Any], Any]) -> Any:
    """An operation on a vector and a second vector or scalar."""

    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, first, values[0], _spread(context, builder, values[1], second, first))

        return first(first, second), generate

    return apply


def _less(builder: Any, lanes: Lanes, first: Any, second: Any) -> Any:
    return (builder.fcmp_ordered if lanes.is_float else builder.icmp_signed)("<", first, second)


def _define_operator(symbol: Any, on_floats: str, on_integers: str) -> None:
    apply = _elementwise(
        lambda b, lanes, x, y: getattr(b, on_floats if lanes.is_float else on_integers)(x, y)
    )

    @overload(symbol, jit_options={"forceinline": True, "fastmath": {"contract"}})
    def _(first, second):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  Numba compares signatures
        return (lambda first, second: apply(first, second)) if isinstance(first, Lanes) else None


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")

minimum = _elementwise(lambda b, lanes, x, y: b.select(_less(b, lanes, x, y), x, y))
maximum = _elementwise(lambda b, lanes, x, y: b.select(_less(b, lanes, y, x), x, y))
# 1 in the lanes where the first exceeds the second, else 0.
exceeds = _elementwise(
    lambda b, lanes, x, y: b.select(_less(b, lanes, y, x), lanes.llvm([1] * lanes.width), lanes.llvm(None))
)
# The second in every lane, with the first's type.
filled = _elementwise(lambda b, lanes, x, y: y)
# Lane i takes lane i + 1, and the last takes the second's first.
shift_down = _elementwise(lambda b, lanes, x, y: _shuffle(b, x, y, list(range(1, lanes.width + 1))))


def _unary(result: Callable[[Lanes], types.Type], emit: Callable[[Any, Lanes, Any], Any]) -> Any:
    @intrinsic
    def apply(_: Any, vector: Any) -> Any:
        return result(vector)(vector), lambda _, builder, __, values: emit(builder, vector, values[0])

    return apply


def _sum_lanes(builder: Any, lanes: Lanes, vector: Any) -> Any:
    width = lanes.width
    while width > 1:
        width //= 2
        halves = (_shuffle(builder, vector, vector, list(range(at, at + width))) for at in (0, width))
        vector = builder.fadd(*halves)
    return builder.extract_element(vector, ir.IntType(32)(0))


total = _unary(lambda lanes: lanes.dtype, _sum_lanes)
magnitude = _unary(lambda lanes: lanes, lambda b, lanes, x: _call(b, f"llvm.fabs.{lanes.suffix}", x.type, x))
to_integers = _unary(
    lambda lanes: Lanes(types.int32, lanes.width),
    lambda b, lanes, x: b.fptosi(x, Lanes(types.int32, lanes.width).llvm),
)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return vector.dtype(vector, types.intp), lambda _, builder, __, values: builder.extract_element(*values)


def _row_addresses(context: Any, builder: Any, array: types.Array, values: Any) -> Iterator[Any]:
    pointer, at, stride, first = values[:4]
    for row in range(ROW):
        turned = builder.and_(builder.add(first, first.type(row)), first.type(ROW - 1))
        yield _address(context, builder, array, pointer, builder.add(at, builder.mul(turned, stride)), _ROW)


@intrinsic
def load_rows(_: Any, array: Any, at: Any, stride: Any, first: Any) -> Any:
    """A ring of 8 rows of 8 values, `stride` apart, from its row `first` on."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        rows = [builder.load(each, align=4) for each in _row_addresses(context, builder, array, values)]
        return cgutils.pack_array(builder, rows)

    return _ROWS(array, types.intp, types.intp, types.intp), generate


@intrinsic
def store_rows(_: Any, array: Any, at: Any, stride: Any, first: Any, rows: Any, adding: Any) -> Any:
    """To where `load_rows` reads: over what is there, or `adding` to it."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        places = _row_addresses(context, builder, array, values)
        for place, row in zip(places, cgutils.unpack_tuple(builder, values[4]), strict=True):
            added = builder.fadd(builder.load(place, align=4), row)
            builder.store(builder.select(values[5], added, row), place, align=4)

    return types.void(array, types.intp, types.intp, types.intp, _ROWS, types.boolean), generate


def linear_maps(choices: Sequence[Sequence[np.ndarray]]) -> Any:
    """`apply(choice, rows)` multiplies 8 rows by each of that choice's matrices in turn.

    The entries are compiled in, so a 0 costs nothing and a ±1 no product.
    """

    def product(builder: Any, matrix: np.ndarray, rows: list[Any]) -> Iterator[Any]:
        for weights in matrix:
            # Units first, so that each product fuses with a sum.
            used = sorted(np.flatnonzero(weights), key=lambda at: abs(weights[at]) != 1)
            terms = [builder.fmul(rows[at], _ROW.llvm([float(np.float32(weights[at]))] * ROW)) for at in used]
            yield reduce(builder.fadd, terms, _ROW.llvm([-0.0] * ROW))

    @intrinsic
    def apply(_: Any, choice: Any, rows: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = cgutils.alloca_once(builder, values[1].type)
            for index, matrices in enumerate(choices):
                with builder.if_then(builder.icmp_signed("==", values[0], values[0].type(index))):
                    current = cgutils.unpack_tuple(builder, values[1])
                    for matrix in matrices:
                        current = [*product(builder, matrix, current)]
                    builder.store(cgutils.pack_array(builder, current), result)
            return builder.load(result)

        return _ROWS(types.intp, _ROWS), generate

    return apply


_ROW = Lanes(types.float32, ROW)
_ROWS = types.UniTuple(_ROW, ROW)
# For each mask of 8 lanes, the lanes that it keeps, and then the others.
_PACKINGS = np.argsort(1 - (np.arange(256)[:, None] >> np.arange(ROW) & 1), kind="stable").astype(np.int32)


@intrinsic
def append_below(_: Any, array: Any, length: Any, row: Any, bound: Any) -> Any:
    """Append those of 8 integers that are below `bound` to `array[:length]`; return the new length.

    It writes all 8, so the array needs that much room past the end. LLVM's own compress is slow on AVX2.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        keep = _less(builder, row, values[2], _spread(context, builder, values[3], bound, row))
        bits = builder.zext(builder.bitcast(keep, ir.IntType(ROW)), values[1].type)
        table = ir.ArrayType(row.llvm, 256)([row.llvm(each) for each in _PACKINGS.tolist()])
        orders = context.insert_unique_const(builder.module, "packings", table)
        order, packed = builder.load(builder.gep(orders, [bits.type(0), bits])), values[2]
        for at in map(ir.IntType(32), range(ROW)):
            chosen = builder.extract_element(values[2], builder.extract_element(order, at))
            packed = builder.insert_element(packed, chosen, at)
        builder.store(packed, _address(context, builder, array, values[0], values[1], row), align=4)
        return builder.add(values[1], builder.ctpop(bits))

    return types.intp(array, types.intp, row, bound), generate


@kernel
def aligned(length: int, dtype: Any) -> np.ndarray:
    """Uninitialised 4-byte values that start on a cache line."""
    spare = np.empty(length + WIDTH, dtype)
    start = (WIDTH - np.intp(spare.ctypes.data) // 4 % WIDTH) % WIDTH
    return spare[start : start + length]
