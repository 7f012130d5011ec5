"""Tracing of NumPy code to ONNX, through NumPy's dispatch protocols.

The geometry and the masks work on small arrays, where NumPy is faster than PyTorch, so PyTorch's exporter cannot trace
them. In a graph every number is float32. A write to an array does not reach its views.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, partialmethod
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .graph_builder import GraphBuilder

_SLICE_LIMIT = 2**31 - 1  # ONNX clamps the bounds of a slice to the axis


class TracedArray(NDArrayOperatorsMixin):
    """The value `name` in a graph. NumPy computes `example` alongside it, which supplies the shape and the dtype."""

    def __init__(self, builder: GraphBuilder, name: str, example: Any) -> None:
        self.builder, self.name, self.example = builder, name, np.asarray(example)
        self.shape, self.ndim = self.example.shape, self.example.ndim

    @classmethod
    def from_input(cls, builder: GraphBuilder, name: str, *shape: int | None, dtype: type = np.float32) -> Self:
        """None in `shape` is a dynamic axis. The traced code must not read its length."""
        return cls(builder, builder.add_input(name, dtype, shape), np.ones([size or 2 for size in shape], dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **layout: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        return _write_output(self.__array_function__(ufunc, (), inputs, {}), out and out[0])

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in _COMPOSITES:
            return _COMPOSITES[function](*args, **kwargs)
        if function not in _PRIMITIVES:
            raise TypeError(f"numpy.{function.__name__} cannot be traced. Add it to {__name__}.")
        with np.errstate(all="ignore"):  # the examples are arbitrary
            example = function(*_get_examples(args), **kwargs)
        return TracedArray(self.builder, _PRIMITIVES[function](self.builder, *args, **kwargs), example)

    def __getitem__(self, key: Any) -> "TracedArray":
        """Supports basic indexing, and one list of indices or one traced boolean mask."""
        items = list(key) if isinstance(key, tuple) else [key]
        name, axis, add_node = self.name, 0, self.builder.add_node
        for item in items:
            if item is Ellipsis:
                axis += self.ndim - sum(other is not None for other in items)
            elif item is None:
                name = add_node("Unsqueeze", name, np.array([axis]))
            elif isinstance(item, TracedArray):
                name = add_node("Compress", name, item.name, axis=axis)
            elif not isinstance(item, slice):
                name = add_node("Gather", name, np.array(item, np.int64), axis=axis)
                axis += np.ndim(item) - 1
            elif item != slice(None):
                step = item.step or 1
                start = item.start if item.start is not None else 0 if step > 0 else -1
                stop = item.stop if item.stop is not None else _SLICE_LIMIT * np.sign(step)
                name = add_node("Slice", name, *np.array([[start], [stop], [axis], [step]], np.int64))
            axis += 1
        return TracedArray(self.builder, name, self.example[_get_examples(key)])

    def __setitem__(self, key: slice, value: "TracedArray") -> None:
        """Supports a slice of the first axis, and a value with that slice's shape."""
        parts = [self[: key.start or 0], value, *([] if key.stop is None else [self[key.stop :]])]
        _write_output(np.concatenate(parts), self)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.example)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("The value of a traced array is unknown, so it can be neither tested nor converted.")

    __float__ = __int__ = __array__ = __bool__

    def _call_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    sum, mean, max, min, any, clip, ravel = map(
        partial(partialmethod, _call_function), (np.sum, np.mean, np.max, np.min, np.any, np.clip, np.ravel)
    )
    T = property(np.transpose)

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, np.ravel(shape))

    def astype(self, dtype: type, order: str = "K") -> "TracedArray":
        """`dtype` is a float type."""
        return TracedArray(self.builder, _convert_operand(self.builder, self), self.example.astype(np.float32))

    def tolist(self) -> Self:
        return self

    item = tolist


def _get_examples(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_get_examples, value))
    return value.example if isinstance(value, TracedArray) else value


def _write_output(result: Any, out: Any) -> Any:
    """Implements NumPy's `out`. A plain array cannot hold `result`, which `+=` then binds in its place."""
    if isinstance(out, TracedArray):
        vars(out).update(vars(result))
        return out
    return result


def _convert_operand(builder: GraphBuilder, value: Any, dtype: type = np.float32) -> str:
    if not isinstance(value, TracedArray):
        return builder.add_constant(np.asarray(value, dtype))
    return value.name if (value.example.dtype == bool) == (dtype is bool) else builder.add_cast(value.name, dtype)


def _add_operator(operator: str, dtype: type, builder: GraphBuilder, *operands: Any, **attributes: Any) -> str:
    return builder.add_node(operator, *(_convert_operand(builder, value, dtype) for value in operands), **attributes)


def _add_reduction(
    operator: str, builder: GraphBuilder, array: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> str:
    axes = None if axis is None else np.ravel(axis) % array.ndim  # ONNX Runtime needs them positive on an empty array
    return builder.add_node(operator, _convert_operand(builder, array), axes, keepdims=int(keepdims))


def _add_concatenation(builder: GraphBuilder, arrays: Sequence[Any], axis: int = 0) -> str:
    dtype = bool if np.result_type(*_get_examples(arrays)).kind == "b" else np.float32
    return _add_operator("Concat", dtype, builder, *arrays, axis=axis)


def _stack_arrays(arrays: Sequence[Any], axis: int = 0) -> Any:
    key = (*[slice(None)] * (axis % (arrays[0].ndim + 1)), None)
    return np.concatenate([array[key] for array in arrays], axis)


def _split_array(array: Any, count: int) -> list[Any]:
    return list(array.reshape(count, -1, *array.shape[1:]))


_FLOAT_OPERATORS: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow", np.matmul: "MatMul"},
    **{np.negative: "Neg", np.abs: "Abs", np.sign: "Sign", np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round"},
    **{np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log", np.sin: "Sin", np.maximum: "Max", np.minimum: "Min"},
    **{np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater", np.greater_equal: "GreaterOrEqual"},
    **{np.equal: "Equal", np.transpose: "Transpose"},
}
_BOOLEAN_OPERATORS = {np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not"}
_REDUCTIONS = {np.sum: "ReduceSum", np.mean: "ReduceMean", np.max: "ReduceMax", np.min: "ReduceMin"}
# Each takes the builder and the function's arguments, and returns the name of the result.
_PRIMITIVES: dict[Any, Callable[..., str]] = {
    **{function: partial(_add_operator, name, np.float32) for function, name in _FLOAT_OPERATORS.items()},
    **{function: partial(_add_operator, name, bool) for function, name in _BOOLEAN_OPERATORS.items()},
    **{function: partial(_add_reduction, name) for function, name in _REDUCTIONS.items()},
    np.concatenate: _add_concatenation,
    np.reshape: lambda builder, array, shape: builder.add_node("Reshape", array.name, np.array(shape, np.int64)),
    np.einsum: lambda builder, text, *arrays: _add_operator("Einsum", np.float32, builder, *arrays, equation=text),
    np.zeros_like: lambda builder, array: builder.add_node("ConstantOfShape", builder.add_node("Shape", array.name)),
    np.where: lambda builder, condition, *arrays: builder.add_node(
        "Where", _convert_operand(builder, condition, bool), *(_convert_operand(builder, array) for array in arrays)
    ),
}
# These are written with the primitives.
_COMPOSITES: dict[Any, Callable[..., Any]] = {
    np.square: lambda array: array * array,
    np.hypot: lambda x, y: np.sqrt(x * x + y * y),
    np.clip: lambda array, low, high=np.inf, out=None: _write_output(np.minimum(np.maximum(array, low), high), out),
    np.any: lambda array, axis=None: array.sum(axis) > 0,
    np.ptp: lambda array, axis: array.max(axis) - array.min(axis),
    np.linalg.norm: lambda array, axis: np.sqrt(np.square(array).sum(axis)),
    np.ravel: lambda array: array.reshape(-1),
    np.column_stack: lambda arrays: np.concatenate([array.reshape(len(array), -1) for array in arrays], 1),
    np.stack: _stack_arrays,
    np.split: _split_array,
}
