"""Tuning through TVM's tracker, with everything on 127.0.0.1."""

import contextlib
import socket
import threading

import psutil
import pytest
from command_line import failure
from tuning import BuildersHere, background, records_in, save_pointwise, tasks_of, wait_until
from tvm import rpc

import voxc as api
from voxc.autotune import builders, fleet
from voxc_runtime import VoxcError


@contextlib.contextmanager
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def keys(port):
    with contextlib.suppress(VoxcError):
        return fleet.server_keys(("127.0.0.1", port))


def test_tuning_goes_on_when_one_of_two_servers_is_killed(tmp_path, monkeypatch):
    model, file = save_pointwise(tmp_path / "m.onnx"), tmp_path / "records.jsonl"
    monkeypatch.setattr(builders, "Builders", BuildersHere)
    with closed_port() as port:
        address = f"127.0.0.1:{port}"
    with contextlib.ExitStack() as running:
        options = ("--host", "127.0.0.1", "--port", port, "--port-end", port + 1, "--silent")
        running.enter_context(background(tmp_path, "-m", "tvm.exec.rpc_tracker", *options))
        wait_until(lambda: keys(port) == [])
        serve = ("-m", "voxc", "serve", "--tracker", address, "--key", "twins")
        servers = [running.enter_context(background(tmp_path, *serve)) for _ in range(2)]
        wait_until(lambda: keys(port) == ["twins"] * 2)
        listeners = [child for server in servers for child in psutil.Process(server.pid).children()]
        sockets = [each for listener in listeners for each in listener.net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in sockets] == ["127.0.0.1"] * 2

        call, killed, one_at_a_time = fleet.FleetRunner._call, [], threading.Lock()
        defaults = len(tasks_of(model))

        def call_and_kill(self, function, *arguments):
            """Kills the server that has just taken the first candidate after the defaults."""
            with one_at_a_time:
                if len(records_in(file)) < defaults or killed:
                    return call(self, function, *arguments)
                wait_until(lambda: not any(listener.children() for listener in listeners))
                session = rpc.connect_tracker("127.0.0.1", port).request("twins")
                wait_until(lambda: any(listener.children() for listener in listeners))
                killed.append(next(listener for listener in listeners if listener.children()).parent())
                killed[0].kill()
                wait_until(lambda: keys(port) == ["twins"])
            return session.get_function(function)(*arguments)

        monkeypatch.setattr(fleet.FleetRunner, "_call", call_and_kill)
        with pytest.warns(UserWarning, match="a server was lost") as warned:
            results = api.tune(model, file, trials=4, tracker=address, key="twins")
        assert (len(warned), sum(server.poll() is None for server in servers)) == (1, 1)
        assert sum(result["trials"] for result in results) == 4
        assert not any(record.error for record in records_in(file))

        monkeypatch.setattr(fleet, "_SERVER_SECONDS", 0)
        assert "it has ['twins']" in failure("tune", model, "-o", file, "--tracker", address, "--key", "other")


def test_a_missing_tracker_is_named(tmp_path):
    model = save_pointwise(tmp_path / "m.onnx")
    with closed_port() as port:
        options = ("--tracker", f"127.0.0.1:{port}", "--key", "k")
        for command in (("tune", model, "-o", tmp_path / "r.jsonl"), ("serve",)):
            assert f"cannot reach a tracker at 127.0.0.1:{port}" in failure(*command, *options)
