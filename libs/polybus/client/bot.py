"""A bot: a file with `async def main(client, ...)`, and the parameters that it is given."""

import inspect
import sys
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from importlib.machinery import SourceFileLoader
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from polybus.client.client import Client

Bot = Callable[..., Coroutine[Any, Any, object]]
MODULE = "polybus_bot"


class BotError(Exception):
    """The bot cannot be started. The text says why, for the person who wrote it."""


def load_bot(
    bot: Bot | str | PathLike[str], params: Mapping[str, object], *, convert_all: bool = False
) -> Callable[[Client], Coroutine[Any, Any, object]]:
    """A parameter given as text takes the type of its annotation or, without one, of its default.

    With `convert_all` every parameter does, since a configuration file cannot say that a number is a `Decimal`.
    """
    main = bot if callable(bot) else _main_of(Path(bot))
    if not inspect.iscoroutinefunction(main) or not inspect.signature(main).parameters:
        raise BotError(f"{bot} must define `async def main(client)`")
    _client, *others = inspect.signature(main, eval_str=True).parameters.values()
    named = {each.name: each for each in others if each.kind != each.VAR_KEYWORD}
    takes_any_name = len(named) < len(others)
    if (unknown := params.keys() - named.keys()) and not takes_any_name:
        raise BotError(f"the bot has no parameter {min(unknown)!a}; it has {', '.join(named) or 'none'}")
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in params]:
        raise BotError(f"the bot needs a value for {missing[0]}")
    arguments = dict(params)
    for name, value in params.items():
        if name in named and (convert_all or isinstance(value, str)):
            arguments[name] = _convert(named[name], value)
    return partial(main, **arguments)


def _main_of(path: Path) -> Any:
    """The file runs as `python` would run it, except that it is not `__main__`."""
    if not path.is_file():
        raise BotError(f"{path} is not a file")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    module = sys.modules[MODULE] = ModuleType(MODULE)
    module.__file__ = str(path)
    code = SourceFileLoader(MODULE, str(path)).source_to_code(path.read_bytes(), path)
    exec(code, module.__dict__)
    return getattr(module, "main", None)


def _convert(parameter: inspect.Parameter, value: object) -> object:
    kind = parameter.annotation
    if kind is parameter.empty:
        kind = Any if parameter.default in (parameter.empty, None) else type(parameter.default)
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise BotError(f"{parameter.name}={value!a}: {error}") from None
