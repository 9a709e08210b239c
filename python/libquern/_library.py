"""Finds the C library, calls it, and owns its handles."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import _header, errors


def library_file() -> str:
    """A path, or a name for the system to find."""
    if chosen := os.environ.get("QUERN_LIBRARY"):
        return chosen
    file = "libquern.0.dylib" if sys.platform == "darwin" else "libquern.so.0"
    # The wheel's library is under the prefix that holds this package, or in pip's --target.
    packages = Path(__file__).parents[1]
    own = (packages / "../../..").resolve() if packages.name.endswith("-packages") else packages
    prefixes = [own, Path(sys.prefix), Path(os.path.expanduser("~/.local")), Path("/usr/local")]
    paths = (prefix / folder / file for prefix in prefixes for folder in ("lib", "lib64"))
    return next((str(path) for path in paths if path.exists()), file)


def _open_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_file())
    except OSError as error:
        raise errors.FileError(
            f"Quern's C library cannot be loaded ({error}); install it with `make install`, "
            "or set QUERN_LIBRARY to its file"
        ) from None


@functools.cache
def library() -> SimpleNamespace:
    """The C functions, without their prefix."""
    loaded, functions = _open_library(), SimpleNamespace()
    for name, (result, *parameters) in _header.FUNCTIONS.items():
        function = getattr(loaded, f"quern_{name}")
        function.restype, function.argtypes = result, parameters
        setattr(functions, name, function)
        if name == "version":
            _check_version(function().decode())
    return functions


def _check_version(found: str) -> None:
    """An older library would hand out shorter structs."""
    if [*map(int, found.split("."))] < [*map(int, _header.VERSION.split("."))]:
        raise errors.UnsupportedError(f"this package needs Quern {_header.VERSION}, not {found}")


def call(name: str, *arguments: Any) -> None:
    """Calls a function that returns a status and takes an error last."""
    error = _header.ErrorRecord()
    if status := getattr(library(), name)(*arguments, error):
        raise errors.BY_STATUS.get(status, errors.Error)(error.message.decode(errors="replace"))


def call_for_tokens(name: str, *arguments: Any) -> list[int]:
    tokens, count = ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
    call(name, *arguments, tokens, count)
    try:
        return tokens[: count.value]
    finally:
        library().free(tokens)


def c_string(name: str, value: str | bytes) -> bytes:
    encoded = value.encode() if isinstance(value, str) else value
    if b"\0" in encoded:
        raise errors.ArgumentError(f"{name} holds a NUL character")
    return encoded


def fill(struct: ctypes.Structure, **values: Any) -> None:
    """Sets the fields that are not None. ctypes alone would wrap numbers and cut strings."""
    for name, value in values.items():
        if value is None:
            continue
        try:
            is_text = isinstance(value, str | bytes)
            setattr(struct, name, c_string(name, value) if is_text else value)
        except TypeError:
            raise TypeError(f"{name} cannot be a {type(value).__name__}") from None
        stored = getattr(struct, name)
        if isinstance(stored, int) and stored != value:
            raise errors.ArgumentError(f"{name} is out of range: {value}")


def as_dict(struct: ctypes.Structure) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name, *_ in struct._fields_ if name != "size"}
    if "split" in values:
        devices = values["split"][: values.pop("split_count")]
        values["split"] = [as_dict(device.contents) for device in devices]
    return {
        name: each.decode() if isinstance(each, bytes) else each for name, each in values.items()
    }


class Handle:
    """An engine, tokenizer or session. It is closed with its last reference, or at exit, and keeps
    the handles that it was opened on alive until then."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._pointer = ctypes.c_void_p()
        self.lock = threading.RLock()  # holds off the closing
        call(f"{kind}_open", *arguments, self._pointer)
        self.close = weakref.finalize(self, _close, kind, self._pointer, self.lock, [*arguments])

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        if not self._pointer:
            raise errors.ArgumentError("the handle is closed")
        return self._pointer


def _close(kind: str, pointer: ctypes.c_void_p, lock: Any, kept: list[Any]) -> None:
    with lock:
        address, pointer.value = pointer.value, None
        getattr(library(), f"{kind}_close")(address)
    kept.clear()
