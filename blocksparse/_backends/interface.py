"""What a framework supplies, and the checks of arguments that all share."""

import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from blocksparse import _checks
from blocksparse._backends.ops import Tensor as Tensor
from blocksparse._backends.ops import layout_attributes
from blocksparse._layout import Layout

Tables = Callable[[Layout], dict[str, np.ndarray]]  # a layout's arrays, by an op's names for them
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting `function` and what it calls, without importing TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function


def _is_plain(value: Any) -> bool:
    """Made of Python's or NumPy's numbers, with no tensor among them."""
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return isinstance(value, (int, range, np.integer, np.ndarray))


def _with_python_ints(value: Any) -> Any:
    """In a list, frameworks refuse NumPy's unsigned integers, or join them with others as floats.

    A uint64 keeps its bits.
    """
    if not isinstance(value, (list, tuple)):
        return value
    return [
        int(x.astype(np.int64)) if isinstance(x, np.unsignedinteger) else _with_python_ints(x)
        for x in value
    ]


class Backend(ABC):
    math: Any  # a module with where, ones_like and cumsum
    op_checks_values = False  # whether the op raises a ValueError for a bad offset, bound or page
    op_takes_sinks = False  # whether `run` takes `sink_logits` among the fused op's inputs

    @abstractmethod
    def convert(self, value: Any) -> Tensor: ...

    @abstractmethod
    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    @abstractmethod
    def constant(self, x: Tensor) -> Tensor:
        """The same values, without a gradient."""

    @abstractmethod
    def readable(self, x: Tensor) -> np.ndarray | None:
        """The values, unless they are traced or reading them would wait for a device."""

    @abstractmethod
    def unsigned_ids(self, x: Tensor) -> Tensor:
        """Integers as an op's uint32 operand. One that is negative or too wide stays huge."""

    @abstractmethod
    def signed_ids(self, x: Tensor) -> Tensor:
        """An op's uint32 output as int32 with the same bits."""

    @abstractmethod
    def tables(self, layout: Layout, tables: Tables) -> Mapping[str, Tensor]:
        """The layout's arrays as tensors, which are made once."""

    @abstractmethod
    def run(
        self,
        op: str,
        inputs: Mapping[str, Tensor],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Tensor]:
        """An op's outputs, with its gradient. `labels` are the user's names for inputs.

        Outputs after the first `wanted` may be left out.
        """

    def run_layout(
        self,
        op: str,
        inputs: Mapping[str, Tensor],
        attributes: Mapping[str, Any],
        layout: Layout,
        tables: Tables,
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Tensor]:
        """As `run`, with the layout's own tables and attributes added."""
        inputs = {**inputs, **self.tables(layout, tables)}
        return self.run(op, inputs, {**layout_attributes(layout), **attributes}, labels, wanted)

    def can_warn(self) -> bool:
        return True

    def derived(self, layout: Layout, make: Callable[[Layout], _T]) -> _T:
        """Plain numbers that follow from a layout. `make` runs once, and is not traced."""
        return layout._once(make, lambda: make(layout))

    def is_known_below(self, size: Any, limit: int) -> bool:
        """False for a size that is not known yet, on which this puts no condition."""
        return isinstance(size, int) and size < limit

    def known_integers(self, value: Any) -> int | np.ndarray | None:
        """An argument that `integers` takes, as an int or in int64, if it lies on the host."""
        if isinstance(value, int):
            return value
        if not _is_plain(value):
            return None
        return np.asarray(_with_python_ints(value)).astype(np.int64, copy=False)

    def type_name(self, x: Tensor) -> str:
        return x.dtype.name

    def shape(self, x: Tensor) -> list[Any] | None:
        """Sizes that are not known yet are None or symbolic. None if the rank is unknown too."""
        return list(x.shape)

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x.reshape(shape)

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, [-1])

    def any_along_rows(self, x: Tensor) -> Tensor:
        return x.any(-1)

    def total(self, x: Tensor) -> Tensor:
        return x.sum()

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """Along the first axis."""
        return x[indices]

    def size(self, x: Tensor, axis: int) -> Tensor:
        """An int, or a scalar that goes with int64."""
        return x.shape[axis]

    def poisoned(self, x: Tensor, poison: Tensor) -> Tensor:
        """Times a factor for each sample, or one for all: NaN for bad input, else 1."""
        factors = self.cast(self.flatten(poison), self.type_name(x))
        return x * factors[(slice(None),) + (None,) * (len(x.shape) - 1)]

    # The rest make a tensor of an argument, and name it in their errors.

    def tensor(self, name: str, value: Any) -> Tensor:
        keras_weight: Any = getattr(sys.modules.get("keras"), "Variable", ())
        if isinstance(value, keras_weight):
            value = value.value  # the framework's own tensor, which gets the gradient
        plain = _with_python_ints(_checks.without_numpy_masks(name, value))
        try:
            return self.convert(plain)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must be a tensor, got {type(value).__name__}: {error}"
            ) from None

    def _typed(self, name: str, value: Any, kinds: tuple[str, ...], wanted: str) -> Tensor:
        x = self.tensor(name, value)
        if not self.type_name(x).startswith(kinds):
            raise TypeError(f"{name} must have {wanted} type, got {self.type_name(x)}")
        return x

    def floats(self, name: str, value: Any) -> Tensor:
        x = self.tensor(name, value)
        _checks.float_type(name, self.type_name(x))
        return x

    def dense_inputs(self, q: Any, k: Any, v: Any) -> dict[str, Tensor]:
        return {"q": self.floats("q", q), "k": self.floats("k", k), "v": self.floats("v", v)}

    def real(self, name: str, value: Any) -> Tensor:
        """float32, from a number or from a tensor of numbers, whose gradient it keeps."""
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = _checks.without_numpy_masks(name, value).item()
        if isinstance(value, numbers.Real):
            value = _checks.finite_number(name, value)
        x = self._typed(name, value, ("float", "bfloat", "int", "uint"), "a real number's")
        return self.cast(x, "float32")

    def bias(self, name: str, value: Any) -> Tensor:
        """It keeps its type, since it may be as large as the scores."""
        x = self.tensor(name, value)
        if self.type_name(x).startswith(("bool", "int", "uint")):
            raise TypeError(
                f"{name} must have a float type, got {self.type_name(x)}. It is added to the "
                "scores: pass a mask of bools as `mask`"
            )
        _checks.float_type(name, self.type_name(x))
        return self.cast(x, self.type_name(x))

    def bools(self, name: str, value: Any) -> Tensor:
        """A mask that may be as large as the scores, so that its values cannot be checked."""
        x = self.tensor(name, _checks.without_numpy_masks(name, value, hide=True))
        if self.type_name(x) != "bool":
            raise TypeError(
                f"{name} must be bool, true where a key is visible, got {self.type_name(x)}. Pass "
                f"an additive mask as `bias`, and one of ones and zeros as `{name} != 0`"
            )
        return self.cast(x, "bool")

    def integers(self, name: str, value: Any) -> Tensor:
        """int64. A uint64 keeps its bits, so that ids stay distinct."""
        if isinstance(value, int):
            value = _checks.whole_number(name, value, -(2**63), 2**63 - 1)
        return self.cast(self._typed(name, value, ("int", "uint"), "an integer"), "int64")

    def block_ids(self, name: str, value: Any) -> Tensor:
        return self.unsigned_ids(self._typed(name, value, ("int", "uint"), "an integer"))

    def flags_and_poison(self, name: str, value: Any) -> tuple[Tensor, Tensor | None]:
        """A mask `[batch, length]` as bool, true where bools or integers are not 0.

        An additive mask would be read as its opposite, so a negative value is refused. If the
        values cannot be read, this also gives a float32 factor for each sample's results: NaN if
        it has such a value, else 1.
        """
        x = self.tensor(name, _checks.without_numpy_masks(name, value, hide=True))
        has_sign = not self.type_name(x).startswith(("bool", "uint"))
        is_number = self.type_name(x).startswith(("int", "float", "bfloat"))
        values = self.readable(x) if is_number else None
        if values is not None:
            _checks.refuse_additive(name, values)
        if has_sign and not self.type_name(x).startswith("int"):
            raise TypeError(
                f"{name} must have a bool or integer type, got {self.type_name(x)}; pass "
                "`mask != 0` for a mask of ones and zeros, or `mask == 0` for an additive one"
            )
        flags = self.cast(x, "bool")
        if not has_sign or values is not None or self.shape(x) in ([], ()):
            return flags, None
        poison = self.math.where(self.any_along_rows(x < 0), float("nan"), 1.0)
        return flags, self.cast(poison, "float32")

    def scalar(self, name: str, value: Any) -> Tensor:
        """As `real`, for an op's input that has no axes."""
        return self.real(name, value)

    def vector(self, name: str, value: Any) -> Tensor:
        """As `integers`, for an op's input that has one axis, from a scalar or a vector."""
        x = self.integers(name, value)
        shape = self.shape(x) or []
        if len(shape) > 1:
            raise ValueError(f"{name} must be a scalar or a vector, got shape {shape}")
        return self.flatten(x)
