"""What this process remembers about its job."""

import dataclasses


@dataclasses.dataclass
class Job:
    num_gathers: int = 0
    # The coordinator never forgets a barrier, so one name is reused until a wait on it fails.
    barrier: str = "jax_ep"
    deadlines: dict[object, float] = dataclasses.field(default_factory=dict)  # The oldest is first.


THIS_JOB = Job()
