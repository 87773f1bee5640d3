"""The processes of a job: how they find each other, join and agree. Nothing here needs a GPU.

The launcher's agents import `addresses` without JAX, so this file imports nothing.
"""
