"""The native side of a group: the CUDA module, its windows and the watchdog."""
