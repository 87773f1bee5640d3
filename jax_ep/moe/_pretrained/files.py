"""A checkpoint's files, in a folder or on the hub. Only JSON and safetensors are ever opened."""

import functools
import json
import os
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

try:
    import safetensors
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import tqdm as tqdm  # It shares a terminal with downloads' bars.
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"`from_pretrained` needs {error.name}. Install jax_ep with its `pretrained` extra, or run "
        "`pip install safetensors huggingface-hub`.",
        name=error.name,
    ) from error

CONFIG, INDEX, ONE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
_DTYPES = {
    "F64": jnp.float64,
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I32": jnp.int32,
    "I8": jnp.int8,
    "U8": jnp.uint8,
}


class Tensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def mapped(self) -> np.ndarray:
        """The pages that are read stay in this process's memory only as long as the result."""
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)


class Files:
    """A file of the hub is fetched when it is first needed."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        self.source, self._folder = source, Path(source).expanduser()
        self._is_on_hub = isinstance(source, str) and not self._folder.exists()
        self._headers: dict[str, dict[str, Any]] = {}
        if self._is_on_hub:
            self._folder = _snapshot(str(source), revision)
        elif not self._folder.is_dir():
            raise FileNotFoundError(f"{source} is not a folder. Name the one that holds {CONFIG}.")
        elif revision is not None:
            raise ValueError(f"`revision` is {revision!r}, but {source} is a folder. Leave it out.")

    def json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((path := self._path(name)).read_bytes())
        except ValueError as error:
            raise _damaged(self._folder / name, error) from error
        if not isinstance(content, dict):
            raise _damaged(path, "it holds no JSON object")
        return content

    @functools.cached_property
    def holders(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        if not (self._folder / ONE_FILE).exists():  # An index beside it is a leftover.
            try:
                return self._read_index()
            except FileNotFoundError:
                pass
        try:
            return dict.fromkeys(self._header(ONE_FILE), ONE_FILE)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Neither {INDEX} nor {ONE_FILE} was found in {self.source}. Download the model's "
                "safetensors with their index. Other formats are not read: a pickle can run code."
            ) from error

    def tensor(self, name: str) -> Tensor:
        path = self._folder / (file := self.holders[name])
        if (entry := self._header(file).get(name)) is None:
            raise _damaged(path, f"it lacks the tensor `{name}`, which {INDEX} says it holds")
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"`{name}` in {path} has the dtype {entry['dtype']}, but only {', '.join(_DTYPES)} "
                "are read. Use the model's release in another format."
            )
        return Tensor(path, entry["offset"], (*entry["shape"],), np.dtype(_DTYPES[entry["dtype"]]))

    def _read_index(self) -> dict[str, str]:
        holders = self.json(INDEX).get("weight_map")
        if not isinstance(holders, dict) or not all(isinstance(x, str) for x in holders.values()):
            raise _damaged(self._folder / INDEX, "it has no `weight_map` from tensors to files")
        # Only the names are judged. Every file in the hub's cache is a link out of its folder.
        for file in map(PurePath, set(holders.values())):
            if file.is_absolute() or ".." in file.parts or file.suffix != ".safetensors":
                raise ValueError(
                    f"{self._folder / INDEX} names the file '{file}', but may name only "
                    "*.safetensors within its folder. Download the checkpoint again."
                )
        return holders

    def _header(self, file: str) -> dict[str, Any]:
        """safetensors checks the file. It cannot slice it for us, as it gives NumPy no FP8."""
        if file not in self._headers:
            try:
                safetensors.safe_open(path := self._path(file), "numpy")
            except safetensors.SafetensorError as error:
                raise _damaged(self._folder / file, error) from error
            with path.open("rb") as stream:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                header.pop("__metadata__", None)
                for entry in header.values():
                    entry["offset"] = stream.tell() + entry["data_offsets"][0]
            self._headers[file] = header
        return self._headers[file]

    def _path(self, name: str) -> Path:
        if self._is_on_hub:  # A snapshot's folder is named after its commit.
            return _download(str(self.source), name, self._folder.name)
        if not (path := self._folder / name).is_file():
            raise FileNotFoundError(f"{path} is missing. Download the whole checkpoint.")
        return path


@functools.cache
def _snapshot(model: str, revision: str | None) -> Path:
    """Cached, so that all of a model's layers come from one commit."""
    return _download(model, CONFIG, revision).parent


def _download(model: str, name: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except (
        errors.EntryNotFoundError,
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise FileNotFoundError(
            f"{model} is not a folder, and the hub gave no {name} for that name: {error}"
        ) from error


def _damaged(path: Path, reason: object) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Download it again, with Git LFS if by git.")
