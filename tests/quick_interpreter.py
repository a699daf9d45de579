"""Spares Triton's interpreter work that changes no result, and would be most of the CPU suite."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def patch_once_a_launch():
    """The interpreter patches `triton.language` at every helper call; once a launch is enough."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        origin = function.__globals__["__name__"].startswith("triton.")
        if origin not in patched:
            patched.add(origin)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def scan_by_doubling(self, tensors):
    """Its own scan calls the combining function once for each element."""
    lines = [np.moveaxis(x.handle.data, self.axis, 0).copy() for x in tensors]
    for gap in (2**bit for bit in range((len(lines[0]) - 1).bit_length())):
        sides = [np.roll(x, gap, 0) for x in lines] + lines
        both = [
            self.to_tensor(x, like.dtype) for x, like in zip(sides, [*tensors] * 2, strict=True)
        ]
        results = self.combine_fn.fn(*both)
        for line, result in zip(lines, results if len(lines) > 1 else [results], strict=True):
            line[gap:] = result.handle.data[gap:]
    pairs = zip(lines, tensors, strict=True)
    return [self.to_tensor(np.moveaxis(x, 0, self.axis).copy(), like.dtype) for x, like in pairs]


def remember_types():
    """Every operation builds and checks its result's type and shape anew, from a few that recur."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    to_numpy, blocks, tensors, numpy_types = interpreter._get_np_dtype, {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        self.__dict__ = {**blocks[key], "element_ty": element_ty}

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = {**tensors[type.name], "handle": handle, "type": type, "dtype": type.scalar}

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = to_numpy(type)
        return numpy_types[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = numpy_type


def speed_up():
    patch_once_a_launch()
    remember_types()
    interpreter.ScanOps.generic_scan = scan_by_doubling
    # It computes a test for overflow at each int32 operation, which it never asserts.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
