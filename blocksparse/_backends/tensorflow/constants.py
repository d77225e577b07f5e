"""A layout's arrays as tensors, made once for each device and shared where TensorFlow allows."""

import tensorflow.compat.v2 as tf

from blocksparse._backends.interface import Tables
from blocksparse._layout import Layout


def constants(layout: Layout, *sources: Tables) -> dict[str, tf.Tensor]:
    device = tf.identity(0.0).device  # where the caller's ops go; may be empty in a graph
    # Nothing is lifted out of a function in a v1 graph: a `Defun` would take it as a further
    # argument, unknown to its `grad_func`, and outside it a device that is missing is an error.
    cached = _shared if tf.compat.v1.executing_eagerly_outside_functions() else _in_this_graph
    return {name: x for arrays in sources for name, x in cached(layout, arrays, device).items()}


def _shared(layout: Layout, arrays: Tables, device: str) -> dict[str, tf.Tensor]:
    def make() -> dict[str, tf.Tensor]:
        # Outside any function that is being traced, or each would hold a copy of the tables.
        # An eager constant lies in host memory; the identity moves it to the device.
        with tf.init_scope(), tf.device(device or None):
            return {name: tf.identity(x, name=name) for name, x in arrays(layout).items()}

    return layout._once((arrays, device), make)


def _in_this_graph(layout: Layout, arrays: Tables, device: str) -> dict[str, tf.Tensor]:
    # A function shares its caller's collections. Those whose key is no string are never exported.
    graph = tf.compat.v1.get_default_graph()
    kept = graph.get_collection_ref((layout._key, arrays, device, graph))
    if not kept:
        with tf.control_dependencies(None):  # also leaves any v1 loop or branch
            kept.append({name: tf.constant(x, name=name) for name, x in arrays(layout).items()})
    return kept[0]
