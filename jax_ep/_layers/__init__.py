"""Whole layers, with no Flax."""
