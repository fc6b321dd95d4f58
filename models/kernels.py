"""How loops are compiled.

Every new install waits for the compiler, so kernels keep to loops over numbers. A sort, a list or the assignment of
an array to a slice each takes numba seconds; the caller does those with NumPy.

What a kernel calls is inlined. Otherwise the run that compiles the kernel links to one copy, runs that load it from the
cache use another, and with `fastmath` the two may round differently.
"""

from functools import partial

from numba import njit
from numba.extending import register_jitable

kernel = partial(njit, cache=True, nogil=True, no_cfunc_wrapper=True)
# Compiled only as a part of the kernels that call it. From Python it is a plain function.
subroutine = register_jitable(fastmath=True, forceinline=True)
