"""The command line's settings of the whole process."""

import platform
import subprocess
import sys

import pytest

KEPT_AFTER_FREEING = """
import ctypes, pathlib, resource, sys
from cavp_jax.cli import process

def address_space():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()

process.importlib.util.find_spec = lambda name: None  # As with no accelerator's plug-in.
process.keep_freed_memory()
before, size = address_space(), int(sys.argv[1])
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size))))
print((address_space() - before) / size)
"""


@pytest.mark.parametrize(("size", "share"), [(2**29, 1), (2**31, 0)])
def test_freed_blocks_are_kept_unless_they_are_huge(size, share):
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split("."))) < (2, 36):
        pytest.skip("needs glibc 2.36")
    kept = subprocess.check_output([sys.executable, "-c", KEPT_AFTER_FREEING, str(size)])
    assert float(kept) == pytest.approx(share, abs=0.1)
