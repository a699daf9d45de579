"""Every op's `Case`, gathered from the `CASES` of each module in this folder."""

import importlib
import pkgutil

ALL = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]
BY_NAME = {case.name: case for case in ALL}
