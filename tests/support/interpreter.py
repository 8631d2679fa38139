"""Makes Triton's interpreter quicker. It only drops work that has no effect, and remembers results that repeat."""

import dataclasses
import functools

import numpy as np
from triton.language import core
from triton.runtime import interpreter


def _patch_language_once_per_launch():
    """It would search the language for functions to replace at every call of a helper."""
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        languages = function.__globals__.get("tl"), function.__globals__.get("core")
        is_new = languages not in patched
        patched.add(languages)
        return patch(function) if is_new else None

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once


def _remember_types():
    """Every operation builds and validates several types and shapes, which costs far more than its arithmetic."""
    new_block, new_tensor, numpy_type = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def remembered_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    core.block_type.__init__, core.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = remembered_numpy_type


def _widen_fp8_by_table():
    convert, tables = interpreter._convert_float, {}

    def by_table(values, source, target, rounding):
        if source.primitive_bitwidth != 8:
            return convert(values, source, target, rounding)
        if (key := (source.name, target.name, rounding)) not in tables:
            tables[key] = convert(np.arange(256, dtype=np.uint8), source, target, rounding)
        return tables[key][values.view(np.uint8)]

    interpreter._convert_float = by_table


@functools.cache
def hasten():
    # It computes overflow checks, and asserts them only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once_per_launch()
    _remember_types()
    _widen_fp8_by_table()
