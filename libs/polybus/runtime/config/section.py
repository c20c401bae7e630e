"""The base of every table in the configuration, and the value types that they share."""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Literal, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import from_json

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        choices = {name: _choices(field.annotation) for name, field in cls.model_fields.items()}
        return {name: as_choice(value, choices.get(name, ())) for name, value in given.items()}


def _choices(annotation: object) -> tuple[object, ...]:
    """The values of a `Literal`, also within a union."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in _choices(part))


def as_choice(value: T, choices: Collection[object]) -> T | str:
    """The choice that `value` names in any letter case, or else `value`."""
    if isinstance(value, str) and (name := value.strip().lower()) in choices:
        return name
    return value


def _as_list(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return from_json(value)
    return [part for part in value.split(",") if part.strip()]


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
"""A list of strings, which the environment gives as JSON or separated by commas."""


def check_url(*schemes: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            parts = urlsplit(text)
            valid = parts.scheme in schemes and (parts.hostname or parts.scheme == "unix") and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(f"must be a URL like {schemes[0]}://host:port")
        return text.rstrip("/")

    return check


HttpUrl = Annotated[str, AfterValidator(check_url("https", "http"))]


def _check_hosts(names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.lower() for name in names)
    if not all(re.fullmatch(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]", name) for name in names):
        raise ValueError("each must be a name or an address without a scheme or a port, such as desk.lan or [fd00::2]")
    return names


Hosts = Annotated[Names, AfterValidator(_check_hosts)]
