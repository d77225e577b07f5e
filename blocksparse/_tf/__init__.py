"""The ops in TensorFlow. Reach them through `_frameworks.tensorflow_part`."""
