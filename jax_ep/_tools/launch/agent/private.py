"""Keeps the job's certificate and key in private files, for as long as the ranks run."""

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def private_files(texts: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yields the path of each text's file. Only their owner can read them, or their folder."""
    if not texts:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="jax-ep-", ignore_cleanup_errors=True) as folder:
        paths = {name: os.path.join(folder, name.lower()) for name in texts}
        for name, path in paths.items():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(texts[name])
        yield paths
