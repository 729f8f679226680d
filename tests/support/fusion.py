"""mx.compile without its fused kernels. On Linux each distinct one costs a call of g++, which takes about a second."""

import ctypes
import sys
from contextlib import contextmanager

_NO_FUSE, _ENABLED = 2, 3  # of CompileMode, in mlx/compile.h
_modes = [_ENABLED]


def _set_mode(mode):
    """MLX has this function in its C++ API, and not in Python. Metal builds kernels quickly, so a Mac always fuses."""
    import mlx.core as mx

    if sys.platform == "linux":
        ctypes.CDLL(mx.__file__)["_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"](mode)


@contextmanager
def fusing(enabled):
    """Whether the graphs that are traced from now on are fused. They are traced and simplified either way."""
    _modes.append(_ENABLED if enabled else _NO_FUSE)
    _set_mode(_modes[-1])
    try:
        yield
    finally:
        _modes.pop()
        _set_mode(_modes[-1])


def enable_compile():
    """Undo ``mx.disable_compile``. MLX's own function would also turn fusion on, for all later tests."""
    import mlx.core as mx

    mx.enable_compile()
    _set_mode(_modes[-1])
