"""The overlap examples as modules. They import each other by name, as scripts in one folder do."""

import importlib
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "examples"
sys.path.append(str(FOLDER))

parts, shared_expert, micro_batches, decode = (
    importlib.import_module(f"overlap_{name}")
    for name in ("parts", "shared_expert", "micro_batches", "decode")
)
