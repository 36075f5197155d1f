"""The command line's settings of the whole process."""

import platform
import signal
import subprocess
import sys

import pytest

KEPT_AFTER_FREEING = """
import ctypes, pathlib, resource, sys, threading
from cavp_jax import cli
from cavp_jax.cli import process, train

def address_space():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()

process.importlib.util.find_spec = lambda name: None  # As with no accelerator's plug-in.
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def allocate():
    before, size = address_space(), int(sys.argv[1])
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size))))
    print((address_space() - before) / size)

def in_a_new_thread(options):
    (thread := threading.Thread(target=allocate)).start()
    thread.join()

cli.train.run = in_a_new_thread
cli.run_and_exit(["train"])
"""


@pytest.mark.parametrize(("size", "share"), [(2**29, 1), (2**31, 0)])
def test_freed_blocks_are_kept_unless_they_are_huge(size, share):
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split("."))) < (2, 36):
        pytest.skip("needs glibc 2.36")
    kept = subprocess.check_output([sys.executable, "-c", KEPT_AFTER_FREEING, str(size)])
    assert float(kept) == pytest.approx(share, abs=0.1)


STOPPED_WHILE = """
import concurrent.futures, contextlib, signal, sys, threading, time
from cavp_jax import cli

def wait():
    print(flush=True)
    for _ in range(60_000):
        time.sleep(0.01)

def in_a_finaliser():
    type("Doomed", (), {"__del__": lambda self: wait()})()
    while True:
        time.sleep(0.01)

def in_an_import():
    try:
        wait()
    except KeyboardInterrupt:
        raise ImportError("initialization failed")

def in_a_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(wait).result()

def beside_a_thread():
    threading.Thread(target=time.sleep, args=[600]).start()
    wait()

def deaf():
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            wait()

def with_its_own_handler():
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.4), print("saved"), sys.exit(3)))
    wait()

cli.process._GRACE_SECONDS = float(sys.argv[2])
cli._run = lambda options: globals()[sys.argv[1]]()
cli.run_and_exit(["report", "run"])
"""


def stopped(where, grace, number):
    command = [sys.executable, "-c", STOPPED_WHILE, where, str(grace)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        try:
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    return process.returncode, (out + err).strip()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("where", "grace"),
    [
        ("in_a_finaliser", 0.5),
        ("in_an_import", 600),
        ("in_a_thread", 0.5),
        ("beside_a_thread", 0.5),
        ("deaf", 0.1),
    ],
)
def test_a_stop_request_is_honoured_at_any_moment(where, grace, number):
    assert stopped(where, grace, number) == (130, b"Stopped.")


def test_training_takes_its_time_to_save():
    assert stopped("with_its_own_handler", 0.1, signal.SIGTERM) == (3, b"saved")
