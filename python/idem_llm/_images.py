"""Images in messages, and in the library."""

import base64
import binascii
import contextlib
import io
import os
from collections.abc import Iterable, Mapping
from ctypes import c_void_p
from typing import Any

from ._library import Handle
from .errors import ArgumentError, FileError, UnsupportedError


def from_text(text: object) -> bytes:
    """Takes a data URL, or plain base64."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"an image must be bytes, a Path, a PIL image or a data URL, not {type(text).__name__}"
        )
    head, _, data = text.rpartition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")) and any(
        c in text for c in ":."
    ):
        raise UnsupportedError(
            "a string is no URL or path here: give the image's bytes, a Path or a data URL"
        )
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise ArgumentError(f"the image's data is not base64: {error}") from None


def _file_of(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, os.PathLike):
        try:
            with open(image, "rb") as file:
                return file.read()
        except OSError as error:
            raise FileError(str(error)) from None
    if hasattr(image, "getexif"):  # PIL's
        saved = io.BytesIO()
        image.convert("RGBA").save(saved, "PNG", compress_level=1, exif=image.getexif())
        return saved.getvalue()
    return from_text(image)


def read_part(part: Mapping[str, Any]) -> bytes | None:
    """The file of a part that is an image, as transformers, OpenAI or Anthropic writes it."""
    if part.get("type") not in ("image", "image_url", "input_image"):
        return None
    image = next((part[key] for key in ("image", "image_url", "source", "url", "data") if key in part), None)
    if isinstance(image, Mapping):
        image = image.get("url") or image.get("data")
    return _file_of(image)


def open_all(model: Handle, files: Iterable[bytes], handles: contextlib.ExitStack) -> Any:
    """An array of idem_image, which lives as long as the handles."""
    images = [handles.enter_context(Handle("image", model, file, len(file))) for file in files]
    return (c_void_p * len(images))(*(image.value for image in images))
