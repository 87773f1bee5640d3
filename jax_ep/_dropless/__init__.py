"""The routed half of a layer, inside `shard_map`."""
