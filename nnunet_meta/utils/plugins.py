"""Loads networks, trainers and converters through entry points, whether built in or third-party."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal

from nnunet_meta.exceptions import build_unknown_name_error

PluginKind = Literal["architecture", "converter", "trainer"]


@cache
def load_plugin(kind: PluginKind, name: str) -> Any:
    registered = entry_points(group=f"nnunet_meta.{kind}s")
    if name not in registered.names:
        raise build_unknown_name_error(kind, name, registered.names)
    return registered[name].load()
