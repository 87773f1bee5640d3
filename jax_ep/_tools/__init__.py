"""The `jax-ep` command, and what it runs."""
