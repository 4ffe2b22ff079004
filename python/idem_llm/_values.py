"""Checking Python's values on their way to C, where ctypes would cut or wrap them without a word."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from .errors import ArgumentError

Ids: TypeAlias = npt.NDArray[np.int32]
Floats: TypeAlias = npt.NDArray[np.float32]
IdsLike: TypeAlias = Sequence[int] | npt.NDArray[np.integer[Any]]
INT32_MAX = 2**31 - 1
T = TypeVar("T")


def whole(name: str, value: object, least: int = 0, most: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ArgumentError(f"{name} must be a whole number from {least} to {most}, not {value!r:.40}")
    return int(value)


def real(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise ArgumentError(f"{name} must be a number from {least} to {most}, not {value!r:.40}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {value!r:.40}")
    return bool(value)


def option(name: str, value: object, choices: list[str]) -> int:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r:.40}")
    return choices.index(str(value))


def utf8(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {type(value).__name__}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} has half of a surrogate pair at character {error.start}") from None


def c_string(name: str, value: object) -> bytes | None:
    encoded = None if value is None else utf8(name, value)
    if encoded and b"\0" in encoded:
        raise ArgumentError(f"{name} has a NUL, so it is not text")
    return encoded


def mapping(name: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, not {type(value).__name__}")
    return value


def items(name: str, value: Iterable[T]) -> list[T]:
    """A string or a dict can be iterated too, but whoever gives one has left out the list around it."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ArgumentError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def number_array(name: str, value: object, kinds: str, what: str) -> npt.NDArray[Any]:
    """`kinds` are NumPy's letters for the types that may be given."""
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ArgumentError(f"{name} must be a list of {what}, not {value!r:.40}")
    return array


def token_ids(name: str, value: object, n_vocab: int) -> Ids:
    array = number_array(name, value, "iu", "token ids")
    for i in np.flatnonzero((array < 0) | (array >= n_vocab))[:1]:
        raise ArgumentError(f"{name}[{i}] is {array[i]}, outside the vocabulary (0 to {n_vocab - 1})")
    return array.astype(np.int32)
