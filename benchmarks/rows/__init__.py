"""The table of benchmark rows, gathered from the `ROWS` of each module in this folder."""

import importlib
import pkgutil

from ..workloads import Row

ALL: list[Row] = [
    row
    for module in pkgutil.iter_modules(__path__)
    for row in importlib.import_module(f"{__name__}.{module.name}").ROWS
]
