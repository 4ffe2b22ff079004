"""idem from Python: the same bits whatever the batch, the chunking or the cache. See docs/guide/python.md."""

from .chat import ChatOptions
from .errors import (
    ArgumentError,
    CheckError,
    ContextError,
    DeviceError,
    Error,
    FileError,
    FormatError,
    NetworkError,
    NotFiniteError,
    OutOfMemoryError,
    UnsupportedError,
)
from .llm import LLM, Info
from .results import Reply, Score, ToolCall, Verdict
from .sampling import Sampling

__all__ = [
    "LLM",
    "ArgumentError",
    "ChatOptions",
    "CheckError",
    "ContextError",
    "DeviceError",
    "Error",
    "FileError",
    "FormatError",
    "Info",
    "NetworkError",
    "NotFiniteError",
    "OutOfMemoryError",
    "Reply",
    "Sampling",
    "Score",
    "ToolCall",
    "UnsupportedError",
    "Verdict",
]
