"""Makes `Selection` a pytree whose one leaf is `blocks`, and imports no framework for that."""

import json
from typing import Any

from blocksparse._fused.selection import Selection
from blocksparse._hooks import after_import


def _register_with_jax(jax: Any) -> None:
    key = jax.tree_util.GetAttrKey("blocks")
    jax.tree_util.register_pytree_with_keys(
        Selection, lambda x: ([(key, x.blocks)], x._settings), Selection.__tf_unflatten__
    )


def _register_with_torch(torch: Any) -> None:
    trees = torch.utils._pytree
    trees.register_pytree_node(
        Selection,
        lambda x: ([x.blocks], x._settings),
        lambda leaves, settings: Selection.__tf_unflatten__(settings, leaves),
        flatten_with_keys_fn=lambda x: ([(trees.GetAttrKey("blocks"), x.blocks)], x._settings),
        # Exported programs store these.
        serialized_type_name="blocksparse.Selection",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(json.loads(text)),
    )
    # Without this, an exported program of PyTorch 2.6 cannot take one.
    from torch.fx import _pytree as specs

    specs.register_pytree_flatten_spec(Selection, lambda x, _: [x.blocks])
    torch.serialization.add_safe_globals([Selection])  # for such a program's example inputs


def register() -> None:
    """With each framework, as soon as it is imported."""
    after_import("jax", _register_with_jax, "A blocksparse.Selection is no pytree of JAX")
    after_import("torch", _register_with_torch, "A blocksparse.Selection is no pytree of PyTorch")
