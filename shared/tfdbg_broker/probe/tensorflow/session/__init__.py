"""Observes a `tf.compat.v1.Session`."""
