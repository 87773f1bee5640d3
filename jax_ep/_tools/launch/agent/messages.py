"""The lines that pass between the launcher and an agent."""

import json
import os
from typing import Any

BEAT_SECONDS = 0.5  # Each side writes at least this often.
_MARK = b"\x1ejax-ep "  # A login script may print to the same stream.


def encode(kind: str, **fields: Any) -> bytes:
    return _MARK + json.dumps([kind, fields]).encode() + b"\n"


def decode(line: bytes) -> tuple[bytes, str | None, dict[str, Any]]:
    """Returns any text of others before the message, the message's kind and its fields."""
    noise, _, message = line.partition(_MARK)
    if not message.endswith(b"\n"):
        return noise, None, {}
    kind, fields = json.loads(message)
    return noise, kind, fields


def pack(text: str | bytes) -> str:
    """Any bytes as text for JSON, whatever the locale is at either end."""
    return os.fsencode(text).decode("latin-1")


def unpack(text: str) -> bytes:
    return text.encode("latin-1")
