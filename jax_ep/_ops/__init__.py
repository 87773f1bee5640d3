"""`Group`, `Plan` and the public calls, as JAX primitives."""
