"""All that imports TensorFlow. Reach it through `_frameworks.tensorflow_part`."""
