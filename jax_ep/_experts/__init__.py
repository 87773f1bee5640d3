"""The experts' own arithmetic."""
