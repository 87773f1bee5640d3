"""What runs on each host of a job.

It uses only the standard library and `jax_ep._job.addresses`, and is loaded without the
packages above it, so that it starts at once and holds none of JAX's threads.
"""
