"""Mends Triton 3.6's interpreter, in a process that was started with TRITON_INTERPRET=1."""

import os

IS_ON = os.environ.get("TRITON_INTERPRET") == "1"


def mend():
    import numpy
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_new_numpy(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # int() now refuses a shape of (1,)

    def call_device_function(self, *args, **kwargs):
        """The launch has patched `tl` already, and doing so again at each call takes nine tenths of the time."""
        if self.fn.__module__.startswith(tl.__name__) and tl.core.is_builtin(tl.core.full):
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter._patch_lang_tensor = patch_tensor_for_new_numpy
    interpreter.InterpretedFunction.__call__ = call_device_function
    # Its checks of each integer operation for overflow are worked out and then ignored.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    numpy.seterr(all="ignore")  # masked scores overflow, and log(0) is meant


if IS_ON:
    mend()
