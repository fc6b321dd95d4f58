"""Sixteen float32 values as one numba value, so that arithmetic on them compiles to the CPU's vector instructions.

Numba's own vectoriser gives up on loops as short and as branchy as a rasterizer's. LLVM splits these vectors to suit
CPUs with narrower registers.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
Lanes = Any  # exists only inside compiled functions
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_FAST = ("contract", "nnan", "nsz")


def inline[Function](function: Function) -> Function:
    return cast(Function, njit(forceinline=True, fastmath=True, error_model="numpy")(function))


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _lanes:
        return value
    first = builder.insert_element(_FLOATS(None), context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _operation(result: Any, emit: Callable[..., Any]) -> Any:
    """A compiled function of a tuple of operands, in which a plain number stands for that number in every lane."""

    @intrinsic
    def apply(_: Any, operands: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, arguments[0]), operands, strict=True)
            return emit(builder, *(_spread(context, builder, value, kind) for value, kind in values))

        return result(operands), generate

    return apply


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v16f32"), values, fastmath=("fast",)
    )


def _define(symbol: Any, instruction: str) -> None:
    apply = _operation(_lanes, lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FAST))
    overload(symbol)(lambda a, b: (lambda a, b: apply((a, b))) if _lanes in (a, b) else None)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)

_same = _operation(_lanes, lambda builder, a: a)
_choose = _operation(_lanes, lambda builder, a, b, c, d: builder.select(builder.fcmp_ordered(">", a, b), c, d))
_floor = _operation(_lanes, lambda builder, a: _call(builder, "floor", _FLOATS, a))
_magnitude = _operation(_lanes, lambda builder, a: _call(builder, "fabs", _FLOATS, a))
_root = _operation(_lanes, lambda builder, a: _call(builder, "sqrt", _FLOATS, a))
_as_bits = _operation(_lanes, lambda builder, a: builder.bitcast(builder.fptosi(a, _INTS), _FLOATS))
_total = _operation(
    types.float32, lambda builder, a: _call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), a)
)
_any = _operation(
    types.boolean,
    lambda builder, a: builder.icmp_unsigned(
        "!=", builder.bitcast(builder.fcmp_ordered(">", a, _FLOATS(None)), ir.IntType(LANES)), ir.IntType(LANES)(0)
    ),
)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(builder.bitcast(array.data, _FLOATS.as_pointer()), [arguments[1]])


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The `index`th group of sixteen in a contiguous float32 array."""
    return _lanes(array, types.intp), lambda *call: call[1].load(_address(*call), align=4)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(*call: Any) -> Any:
        call[1].store(call[3][2], _address(*call), align=4)
        return call[0].get_dummy_value()

    return types.void(array, types.intp, value), generate


@inline
def filled(value: float) -> Lanes:
    return _same((value,))


@inline
def if_above(a: Lanes, b: Lanes, then: Lanes, otherwise: Lanes) -> Lanes:
    return _choose((a, b, then, otherwise))


@inline
def magnitude(a: Lanes) -> Lanes:
    return _magnitude((a,))


@inline
def root(a: Lanes) -> Lanes:
    return _root((a,))


@inline
def total(a: Lanes) -> Any:
    return _total((a,))


@inline
def any_positive(a: Lanes) -> Any:
    return _any((a,))


@inline
def exp2(x: Lanes) -> Lanes:
    """Two to a power that is not positive, to four parts in a million."""
    x = _choose((x, -60.0, x, -60.0))
    whole = _floor((x + 0.5,))
    f = x - whole
    series = 1.0 + f * (0.69314718 + f * (0.24022651 + f * (0.05550411 + f * (0.00961813 + f * 0.00133336))))
    return series * _as_bits(((whole + 127.0) * 8388608.0,))
