"""What the checks may ask of this host. Nothing here changes it."""

import contextlib
import dataclasses
import re
import resource
import subprocess
from pathlib import Path

_WAIT_SECONDS = 30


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
        """Raises a RuntimeError whose text completes "nvidia-smi ..."."""
        command = ["nvidia-smi", *arguments]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_WAIT_SECONDS)
        except OSError as error:
            raise RuntimeError(f"is not on PATH, or cannot run: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"gave no answer in {_WAIT_SECONDS} s") from None
        if result.returncode:
            said = (result.stdout + result.stderr).strip().partition("\n")[0]
            raise RuntimeError(f"failed with status {result.returncode}: {said}".rstrip(".: "))
        return result.stdout

    def search_nvidia_smi(self, pattern: str, *arguments: str) -> list[str]:
        """Finds nothing if it fails, which the driver's check reports."""
        with contextlib.suppress(RuntimeError):
            return re.findall(pattern, self.nvidia_smi(*arguments), re.MULTILINE)
        return []

    def lockable_bytes(self) -> int | None:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        return None if limit == resource.RLIM_INFINITY else limit
