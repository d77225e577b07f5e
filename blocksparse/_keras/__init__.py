"""The parts of the Keras layer. They use only what all of its backends have."""
