import tensorflow as tf

# Otherwise float32 on a GPU is only good to 1e-3.
tf.config.experimental.enable_tensor_float_32_execution(False)
