"""What the checks may ask of this host. Nothing here changes it."""

import contextlib
import ctypes
import dataclasses
import resource
import subprocess
from pathlib import Path

_PATIENCE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Machine:
    root: Path = Path("/")

    def find(self, pattern: str) -> list[Path]:
        return sorted(self.root.glob(pattern))

    def read(self, path: str | Path) -> str:
        """Empty if it cannot be read, as much of sysfs cannot in a container."""
        with contextlib.suppress(OSError):
            return (self.root / path).read_text(errors="replace").strip()
        return ""

    def nvidia_smi(self, *arguments: str) -> str:
        """Raises FileNotFoundError if there is none, and RuntimeError if it fails."""
        try:
            result = subprocess.run(
                ["nvidia-smi", *arguments],
                capture_output=True,
                text=True,
                timeout=_PATIENCE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"no answer in {_PATIENCE_SECONDS} s") from None
        if result.returncode:
            said = (result.stdout + result.stderr).strip().partition("\n")[0]
            raise RuntimeError(said or f"status {result.returncode}")
        return result.stdout

    def has_library(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
        return False

    def lockable_bytes(self) -> int | None:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return None if limit == resource.RLIM_INFINITY else limit
