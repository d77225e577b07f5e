"""What the layer is made with, and how that is stored in its config and beside its weights."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from blocksparse import _checks
from blocksparse._keras import arguments, lengths, private, recomputing
from blocksparse._keras.attributes import Attribute, Shadowable, WithAttributes
from blocksparse._layout import Layout
from blocksparse.patterns import _stored

# Weights keep the rules that they were trained under, whose number is stored with them:
# 1. Every row takes a position, and `activity_regularizer` is for the output alone.
# 2. Left padding takes no position.
# 3. No padding takes one, even in `attention_mask`, and each packed document starts anew.
_RULES, _MARK, _NOTE = 3, "rules", "blocksparse_rules_"


def _size(name: str, value: int | None, default: int = 0) -> int:
    return default if value is None and default else _checks.whole_number(name, value, 1, 2**31 - 1)


class Settings(private.WithNoteInCheckpoints, WithAttributes):
    num_heads = Attribute("_heads")
    key_dim = Attribute("_key_dim")
    value_dim = Attribute("_value_dim")
    use_bias = Attribute("_use_bias")
    attention_axes = Attribute("_attention_axes")
    pattern = Shadowable("_text")
    max_length = Shadowable("_max_length")
    layout = Attribute("_layout", setter="_set_layout")
    dropout = Attribute("_dropout", setter="_set_dropout")
    tolerance = Attribute("_tolerance", setter="_set_tolerance")
    seed = Attribute("_seed", setter="_set_seed")

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        pattern: Any = None,
        *,
        block_size: int | None = None,
        max_length: int | None = None,
        value_dim: int | None = None,
        num_key_value_heads: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        reorder: bool = False,
        left_padding: bool | None = None,
        tolerance: float = 0.0,
        rules: int = _RULES,
        **layer_kwargs: Any,
    ) -> None:
        arguments.check_backend()
        super().__init__(**layer_kwargs)
        self.supports_masking, self._attention_axes = True, (1,)
        self._heads, self._key_dim = _size("num_heads", num_heads), _size("key_dim", key_dim)
        self._value_dim = _size("value_dim", value_dim, self._key_dim)
        self._key_heads = _size("num_key_value_heads", num_key_value_heads, self._heads)
        if self._heads % self._key_heads:
            raise ValueError(
                f"num_key_value_heads must divide num_heads={num_heads}, got {num_key_value_heads}"
            )
        self._reorder = _checks.flag("reorder", reorder)
        self._left_padding = (
            None if left_padding is None else _checks.flag("left_padding", left_padding)
        )
        if pattern is not None:
            self._use(*_stored.resolve(pattern, block_size, max_length, reorder), max_length)
        elif block_size is not None or reorder:
            raise ValueError("block_size and reorder are for a pattern, and none was given")
        else:
            self._use(None, None, None if max_length is None else _size("max_length", max_length))
        sizes: Any = output_shape if hasattr(output_shape, "__iter__") else [output_shape]
        self._output_sizes = (
            None if output_shape is None else [_size("output_shape", n) for n in sizes]
        )
        self._use_bias, self._seed = bool(use_bias), seed
        self._initializers = {
            "kernel_initializer": keras.initializers.get(kernel_initializer),
            "bias_initializer": keras.initializers.get(bias_initializer),
        }
        self._penalties = {
            "kernel_regularizer": keras.regularizers.get(kernel_regularizer),
            "bias_regularizer": keras.regularizers.get(bias_regularizer),
            "kernel_constraint": keras.constraints.get(kernel_constraint),
            "bias_constraint": keras.constraints.get(bias_constraint),
        }
        self._activity_penalty = keras.regularizers.get(activity_regularizer)
        self._set_dropout(dropout)
        self._set_tolerance(tolerance)
        self._rules_are_traced = False
        self._set_rules(rules)

    def _use(self, layout: Layout | None, text: str | None, max_length: int | None) -> None:
        if layout is not None and layout.shape[0] not in (1, self._heads):
            raise ValueError(
                f"pattern must have 1 or num_heads={self._heads} heads, got {layout.shape[0]}"
            )
        self._layout, self._text = layout, text
        self._max_length = max_length if layout is None else int(max_length or layout.shape[2])
        self._demands = lengths.demands_of(layout)
        self._sees_all = layout is None or layout.num_visible == math.prod(layout.shape)

    def _set_layout(self, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
        self._use(layout, None, None)

    def _set_dropout(self, dropout: float) -> None:
        if not 0 <= _checks.finite_number("dropout", dropout) < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        if dropout and not hasattr(self, "_seed_generator"):
            if self.built:
                raise AttributeError("a built layer cannot gain dropout; make a new layer")
            self._seed_generator = recomputing.new_generator(self._seed)
        self._dropout = float(dropout)

    def _set_tolerance(self, tolerance: float) -> None:
        self._tolerance = _checks.tolerance_of(tolerance)

    def _set_seed(self, seed: int | None) -> None:
        if hasattr(self, "_seed_generator"):
            self._seed_generator.state.assign(keras.random.SeedGenerator(seed).state)
        self._seed = seed

    def _set_rules(self, rules: int) -> None:
        self._rules = _checks.whole_number("rules", rules, 1, _RULES)
        if hasattr(self, "_value_dense"):
            for projection in self._query_dense, self._key_dense, self._value_dense:
                projection.activity_regularizer = None if rules == 1 else self._activity_penalty

    def _skips_left_padding(self) -> bool:
        if self._left_padding is not None:
            return self._left_padding
        # An input fills its grid, so a masked token there is a hole, and keeps its place.
        return self._rules > 1 and not self._demands.grid_tokens

    def _counts_tokens(self) -> bool:
        """Whether a token's position is the number of real ones before it in its document."""
        return self._rules > 2 and self._skips_left_padding()

    def _effects_of_the_rules(self) -> tuple[bool, ...]:
        has_penalty = self._activity_penalty is not None
        return self._skips_left_padding(), self._counts_tokens(), has_penalty and self._rules > 1

    def get_config(self) -> dict[str, Any]:
        layout = self._layout
        return super().get_config() | {
            "num_heads": self._heads,
            "key_dim": self._key_dim,
            "pattern": None if layout is None else _stored.config_of(layout, self._text),
            "block_size": None if layout is None else layout.block_size,
            "max_length": self._max_length,
            "value_dim": self._value_dim,
            "num_key_value_heads": self._key_heads,
            "dropout": self._dropout,
            "use_bias": self._use_bias,
            "output_shape": self._output_sizes and list(self._output_sizes),
            "seed": self._seed,
            "reorder": self._reorder and self._text is not None,  # a stored layout has its order
            "left_padding": self._left_padding,
            "tolerance": self._tolerance,
            "rules": self._rules,
            "activity_regularizer": keras.regularizers.serialize(self._activity_penalty),
            **keras.saving.serialize_keras_object({**self._initializers, **self._penalties}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        given = dict(config)
        if "left_padding" not in inspect.signature(cls.__init__).parameters:
            given.pop("left_padding", None)
        layer = super().from_config(given)
        if "left_padding" in config:
            layer._left_padding = config["left_padding"]
        if "pattern" in config:  # else a subclass wrote all of it, and it tells nothing
            layer._set_rules(config.get("rules", 1))
        return layer

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[_MARK] = np.array(self._rules, "int32")

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name != _MARK})
        if private.is_in_the_file(store):
            self._follow_stored_rules(int(np.array(store[_MARK])) if _MARK in names else 1)

    def _note(self) -> str:
        return f"{_NOTE}{self._rules}"

    def _meet_in_checkpoint(self, names: list[str]) -> None:
        if names[0].startswith(_NOTE):
            self._follow_stored_rules(int(names[0].removeprefix(_NOTE)))
        elif names[-1] == "_output_dense" and not private.are_of_dense_attention(names):
            self._follow_stored_rules(1)

    def _follow_stored_rules(self, stored: int) -> None:
        rules, effects = self._rules, self._effects_of_the_rules()
        self._set_rules(stored)
        if self._rules_are_traced and self._effects_of_the_rules() != effects:
            self._set_rules(rules)  # Keras tries a failed layer again
            raise ValueError(
                "these weights are of a release with other defaults, which a function that is "
                "already traced would not follow; load them into a new model, before its "
                "first predict, evaluate or fit"
            )
