"""Processes and their memory: joining a job, agreeing, and opening a group's native side.

The launcher's agents import `addresses` without JAX, so this file imports nothing.
"""
