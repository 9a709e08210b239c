"""Quern, a local language-model engine.

with libquern.Model("gemma4:e2b") as model:
    for piece in model.chat([{"role": "user", "content": "Hello"}]):
        print(piece, end="", flush=True)
"""

from .embedder import Embedder
from .errors import (
    ArgumentError,
    CancelledError,
    ContextError,
    DeviceError,
    Error,
    FileError,
    FormatError,
    NumericError,
    OutOfMemoryError,
    UnsupportedError,
)
from .model import Model
from .reply import Event, Reply, ToolCall, Usage
from .request import ChatOptions, Message, Options

__all__ = [
    "ArgumentError",
    "CancelledError",
    "ChatOptions",
    "ContextError",
    "DeviceError",
    "Embedder",
    "Error",
    "Event",
    "FileError",
    "FormatError",
    "Message",
    "Model",
    "NumericError",
    "Options",
    "OutOfMemoryError",
    "Reply",
    "ToolCall",
    "UnsupportedError",
    "Usage",
]
