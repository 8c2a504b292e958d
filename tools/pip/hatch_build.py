"""Tells Hatchling that the wheel holds machine code, though for no particular Python."""

from typing import Any

from hatchling.builders.hooks.plugin import interface  # type: ignore[import-not-found]


class Hook(interface.BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
