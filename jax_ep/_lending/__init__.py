"""Lends the busiest experts to the idlest ranks for one call: `Group(spare_slots=n)`."""
