"""Makes Triton's interpreter about three times as fast, and changes none of its results.

It patches `triton.language` again at every call of a device function, although once for each module
in a launch is enough. It also computes overflow checks that only a debug run reads.
"""

import sys
from dataclasses import replace


def speed_up_interpreter():
    if sys.platform != "linux":  # Triton is for Linux only
        return
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):  # a later Triton may differ, and is then only slow
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
