"""Measures on other machines, through TVM's RPC tracker."""

import contextlib
import json
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Job

from .runner import LOST, OUT_OF_TIME, Machine, Result

Address = tuple[str, int]

DESCRIBE, MEASURE = "voxc.describe", "voxc.measure"
_ANSWER_SECONDS = 10  # for a tracker
_SERVER_SECONDS = 20  # for a server to start, or to start again
_QUEUE_SECONDS = 120  # for a server that another tuner holds
_MOST_LOSSES = 8  # in a row


def parse_address(text: str) -> Address:
    host, _, port = str(text).strip().rpartition(":")
    host = host.strip("[]")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ArgumentError(f"the tracker must be given as HOST:PORT, such as 127.0.0.1:9190, not {text!r}")
    return host, int(port)


def check_key(key: str) -> None:
    if not isinstance(key, str) or key.split() != [key] or ":" in key:
        raise ArgumentError(f"the key must be one word with no colon, such as zen4, not {key!r}")


def server_keys(tracker: Address) -> list[str]:
    """One for each server that the tracker knows."""
    remedy = "start one with `python -m tvm.exec.rpc_tracker --host 127.0.0.1`, and check the address"
    place = f"{tracker[0]}:{tracker[1]}"
    try:
        socket.create_connection(tracker, _ANSWER_SECONDS).close()  # TVM's own client would retry for a minute
    except (OSError, UnicodeError) as error:
        raise VoxcError(f"cannot reach a tracker at {place}: {error}; {remedy}") from error

    from tvm import rpc

    answers: queue.Queue[Any] = queue.Queue()
    _in_background(lambda: rpc.connect_tracker(*tracker).summary(), answers.put)
    with contextlib.suppress(queue.Empty):
        if summary := answers.get(timeout=_ANSWER_SECONDS):
            return [server["key"].removeprefix("server:") for server in summary["server_info"]]
    raise VoxcError(f"what listens at {place} does not answer as TVM's RPC tracker does; {remedy}")


class FleetRunner:
    """Each job takes a session of its own, so a server that dies loses only that job."""

    def __init__(self, tracker: Address, key: str) -> None:
        check_key(key)
        self._tracker, self._key, self._losses = tracker, key, 0
        self.width = self._count_servers(math.inf)
        answers: queue.Queue[Any] = queue.Queue()
        _in_background(lambda: self._call(DESCRIBE), answers.put)
        facts = None
        with contextlib.suppress(queue.Empty):
            facts = answers.get(timeout=_QUEUE_SECONDS)
        if not facts:
            raise VoxcError(
                f"no server with the key {key!r} answers; check that `voxc serve` runs there, and its --host"
            )
        if facts.pop("version") != metadata.version("voxc"):
            raise VoxcError(f"the servers with the key {key!r} run another version of voxc; install the same on all")
        self.machine = Machine(**facts | {"features": frozenset(facts["features"])})

    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[tuple[int, list[Result]]]:
        waiting, answers = list(enumerate(jobs)), queue.Queue[tuple[int, Any]]()
        due: dict[int, float] = {}

        def start(number: int, job: Job) -> None:
            seconds = min(job.time_limit + job.reference_time_limit, deadline - time.monotonic())
            due[number] = min(time.monotonic() + seconds + _QUEUE_SECONDS, deadline)
            data = pickle.dumps(job, protocol=5)
            _in_background(lambda: self._call(MEASURE, data, float(seconds)), lambda got: answers.put((number, got)))

        while (waiting or due) and time.monotonic() < deadline:
            self.width = self._count_servers(deadline) if waiting else self.width
            while waiting and len(due) < self.width:
                start(*waiting.pop(0))
            try:
                number, answer = answers.get(timeout=1)
            except queue.Empty:
                self._count_servers(deadline)
                number, answer = next((each for each in due if due[each] < min(time.monotonic(), deadline)), -1), None
            if due.pop(number, None) is not None:
                yield number, self._results(answer, jobs[number], deadline)
        for number in [*due, *(number for number, _ in waiting)]:
            yield number, [OUT_OF_TIME] * len(jobs[number].candidates)

    def _results(self, answer: Any, job: Job, deadline: float) -> list[Result]:
        self._losses = self._losses + 1 if answer is None else 0
        if self._losses > _MOST_LOSSES + self.width:
            raise VoxcError(f"the servers with the key {self._key!r} keep failing; see what `voxc serve` prints there")
        if answer is None:
            return [LOST if time.monotonic() < deadline else OUT_OF_TIME] * len(job.candidates)
        if answer["processor"] != self.machine.processor:
            raise VoxcError(
                f"the key {self._key!r} has servers on both {self.machine.processor} and {answer['processor']}, "
                "whose times do not compare; give each kind of machine a key of its own"
            )
        results: list[Result] = answer["results"]
        return results

    def _count_servers(self, deadline: float) -> int:
        keys = server_keys(self._tracker)
        patience = time.monotonic() + _SERVER_SECONDS
        while self._key not in keys and time.monotonic() < min(patience, deadline):
            time.sleep(0.25)
            keys = server_keys(self._tracker)
        if self._key not in keys and time.monotonic() < deadline:
            raise VoxcError(
                f"the tracker has no server with the key {self._key!r} (it has {sorted(set(keys)) or 'none'}); "
                "start `voxc serve` with that key, and run this again to go on"
            )
        return max(keys.count(self._key), 1)

    def _call(self, function: str, *arguments: object) -> Any:
        from tvm import rpc

        session = rpc.connect_tracker(*self._tracker).request(self._key)
        return json.loads(str(session.get_function(function)(*arguments)))


def _in_background(call: Callable[[], Any], deliver: Callable[[Any], None]) -> None:
    """Delivers None on a failure. TVM's calls have no time limit, so the thread is one that can be abandoned."""

    def work() -> None:
        answer = None
        with contextlib.suppress(Exception):
            answer = call()
        deliver(answer)

    threading.Thread(target=work, daemon=True).start()
