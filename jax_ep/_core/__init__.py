"""What every other folder builds on: options, checks, constants and FP8."""
