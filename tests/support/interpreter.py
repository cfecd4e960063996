"""Makes Triton's interpreter work here, and faster."""

import numpy as np
import torch


def prepare_interpreter():
    """Triton 3.6 takes int() of a loop bound's array of one value, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
    patch_language_once_a_launch(interpreter)
    np.seterr(all="ignore")  # padding rows hold anything
    torch.set_num_threads(1)


def patch_language_once_a_launch(interpreter):
    """The interpreter patches `triton.language` at each call of a device function, which is slow.

    The patches depend only on the function's module, and last until the launch ends.
    """
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
