"""Timing one piece of work, alone or beside a peer's."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.peer import PEER_WORKS

Row = dict[str, Any]


def seconds_each(run: Callable[[int], Any], times: int) -> float:
    """Does the work so many times, and returns the mean seconds."""
    began = time.perf_counter()
    run(times)
    return (time.perf_counter() - began) / times


def measure(name: str, run: Callable[[int], Any], rounds: int, peer: Any = None) -> Row:
    """Takes medians over rounds that alternate with the peer's, after a warm-up of each."""
    run(1)
    # In its first steps, a CPU's heap is still growing.
    times = max(1, int(0.7 / seconds_each(run, 2)))
    peer = peer if name in (*PEER_WORKS, "extract") else None
    if peer:
        peer(name)
    pairs = [(seconds_each(run, times), peer(name) if peer else {}) for _ in range(rounds)]
    row: Row = {"work": name, "seconds": statistics.median(ours_took for ours_took, _ in pairs)}
    if peer:
        seconds = statistics.median(answer["seconds"] for _, answer in pairs)
        row |= {"peer": peer.name, "peer_seconds": seconds, "ratio": seconds / row["seconds"]}
        if "words" in pairs[0][1]:
            row["peer_words"] = pairs[0][1]["words"]
    return row
