"""From a command's annotated signature to its parser.

This uses argparse and not Typer, which takes longer to import than 2000 mocks take to read.
"""

import argparse
import inspect
from collections.abc import Callable
from enum import Enum
from typing import Any, get_args, get_origin


class Option:
    """Marks a parameter in `Annotated`. Its flag follows from its name, unless `flags` are given.

    A bool with no flags gets --name and --no-name. `argument` is the library's name for it in
    messages, if that differs. `is_output` marks a path that the command writes.
    """

    has_flag = True

    def __init__(
        self, *flags: str, help: str, metavar: str = "", argument: str = "", is_output: bool = False
    ) -> None:
        self.flags, self.help, self.metavar = flags, help, metavar
        self.argument, self.is_output = argument, is_output

    def get_flags(self, name: str) -> tuple[str, ...]:
        """Return the flags of the parameter `name`."""
        return self.flags or (f"--{name.replace('_', '-')}",)


class Argument(Option):
    """A positional parameter. A list may be empty if its `metavar` is in square brackets."""

    has_flag = False


def add_arguments(
    parser: argparse.ArgumentParser, command: Callable[..., Any]
) -> dict[str, Option]:
    """Add each parameter of `command`, and return them. A NamedTuple stands for its fields."""
    options: dict[str, Option] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if hasattr(parameter.annotation, "_fields"):
            options |= add_arguments(parser, parameter.annotation)
        else:
            value_type, options[name] = get_args(parameter.annotation)
            _add_argument(parser, name, parameter.default, value_type, options[name])
    return options


def call_command(command: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Call `command` with the `values` that its parser found."""
    arguments = {}
    for name, parameter in inspect.signature(command).parameters.items():
        is_group = hasattr(parameter.annotation, "_fields")
        arguments[name] = call_command(parameter.annotation, values) if is_group else values[name]
    return command(**arguments)


def _add_argument(
    parser: argparse.ArgumentParser, name: str, default: Any, value_type: Any, option: Option
) -> None:
    if type(None) in get_args(value_type):
        value_type = get_args(value_type)[0]
    settings: dict[str, Any] = {"help": option.help.replace("%", "%%")}
    container, item_type = get_origin(value_type), (get_args(value_type) or (value_type,))[0]
    if value_type is bool:
        settings["action"] = "store_true" if option.flags else argparse.BooleanOptionalAction
    elif issubclass(item_type, Enum):
        settings |= {"type": item_type, "choices": list(item_type)}
    else:
        settings |= {"type": item_type, "metavar": name.upper() if item_type is not int else "N"}
    if container is tuple:
        settings |= {"nargs": len(get_args(value_type)), "metavar": tuple(option.metavar.split())}
    elif option.metavar:
        settings["metavar"] = option.metavar.strip("[]")
    if not option.has_flag:
        count = "*" if option.metavar.startswith("[") else "+"
        parser.add_argument(name, **settings, nargs=count if container is list else None)
        return
    if container is list:
        settings["action"] = "append"
    if default is inspect.Parameter.empty:
        settings["required"] = True
    else:
        settings["default"] = default
        settings["help"] += "" if default is None or default is False else f" Default: {default}."
    parser.add_argument(*option.get_flags(name), dest=name, **settings)
