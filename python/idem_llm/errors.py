"""What the package raises."""

from typing import Any


class Error(Exception):
    """If one item of a list is the cause, `index` is its place. If it failed while it ran, `results` has
    those of the others, with None for each that failed."""

    index: int | None = None
    results: list[Any] | None = None

    def __str__(self) -> str:
        return super().__str__() if self.index is None else f"item {self.index}: {super().__str__()}"


class ArgumentError(Error, ValueError):
    """A bad option, token id or message."""


class FileError(Error):
    """A file is missing, cannot be read, or has changed while in use."""


class FormatError(Error):
    """A file is damaged, or is not what its name says."""


class UnsupportedError(Error):
    """A sound model, type or mode that this build or device cannot run."""


class OutOfMemoryError(Error):
    """Too little host or device memory."""


class DeviceError(Error):
    """No such device, or its driver failed."""


class ContextError(ArgumentError):
    """A prompt is longer than the context."""


class NotFiniteError(Error):
    """The model produced a NaN or an infinity."""


class NetworkError(Error):
    """A download failed."""


class CheckError(Error):
    """A finished reply breaks a rule of its schema that no grammar can enforce."""
