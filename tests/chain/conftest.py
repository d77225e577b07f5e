import tests.backends.tensorflow.conftest  # noqa: F401
