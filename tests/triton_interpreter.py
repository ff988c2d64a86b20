"""Makes Triton's interpreter several times as fast, and changes none of its results.

It patches `triton.language` again at every launch and every call of a device function, builds the
same few types over and over, broadcasts in Python, and computes overflow checks that only a debug
run reads.
"""

import sys
from dataclasses import replace
from functools import cache
from operator import index
from types import SimpleNamespace

import numpy as np


def speed_up_interpreter():
    if sys.platform != "linux":  # Triton is for Linux only
        return
    from triton import language
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):  # a later Triton may differ, and is then only slow
        return
    # A process that interprets compiles nothing, so the patches may stay.
    patch = _cached(interpreter._patch_lang, key=lambda function: function.__module__)
    interpreter._patch_lang = lambda function: (patch(function), _KEEP_PATCHES)[1]
    interpreter._get_np_dtype = _cached(interpreter._get_np_dtype, key=lambda type: type.name)
    _reuse_types(language)
    _broadcast_in_numpy(language, interpreter)
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


_KEEP_PATCHES = SimpleNamespace(restore=lambda: None)


def _cached(function, key):
    results = {}

    def cached(argument):
        if (name := key(argument)) not in results:
            results[name] = function(argument)
        return results[name]

    return cached


def _reuse_types(language):
    """A block type's attributes, and a tensor's shape, are copied from the first like it."""
    init_type, init_tensor = language.block_type.__init__, language.tensor.__init__
    types, tensors = {}, {}

    def block_type(self, element_ty, shape):
        if (key := (element_ty.name, *map(index, shape))) not in types:
            init_type(self, element_ty, shape)
            types[key] = vars(self) | {"sizes": key[1:]}
        self.__dict__ = types[key] | {"element_ty": element_ty}

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        self.__dict__ = tensors[type.name] | {"handle": handle, "type": type, "dtype": type.scalar}

    language.block_type.__init__, language.tensor.__init__ = block_type, tensor


def _broadcast_in_numpy(language, interpreter):
    common_sizes = cache(np.broadcast_shapes)

    def stretched(value, sizes):
        data, dtype = value.handle.data, value.handle.dtype.scalar
        stored = data.dtype if value.type.is_block() else interpreter._get_np_dtype(dtype)
        handle = interpreter.TensorHandle(np.empty(sizes, stored), dtype)
        handle.data[...] = data
        return language.tensor(handle, language.block_type(value.dtype, list(sizes)))

    def broadcast(lhs, rhs):
        left, right = getattr(lhs.type, "sizes", ()), getattr(rhs.type, "sizes", ())
        sizes = common_sizes(left, right)
        return (
            lhs if left == sizes else stretched(lhs, sizes),
            rhs if right == sizes else stretched(rhs, sizes),
        )

    interpreter.interpreter_semantic.broadcast_impl_value = broadcast
