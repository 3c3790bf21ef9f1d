"""Stand-ins for Docker and Apptainer. Every image holds the stand-in TGI and the stand-in vLLM.

The daemon is a thread of the test, so its containers are no descendants of kvscope's keeper.
"""

import argparse
import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

import psutil

from tests.support import tgi_stand_in, vllm_stand_in
from tests.support.containers import programs

PROGRAMS = (sys.executable, "-I", "-S", programs.__file__)


def write_program(path, *command, before=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{before}\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)


def image_environment(folder, nvml):
    inside = folder / "image"
    write_program(inside / "vllm", sys.executable, "-S", vllm_stand_in.__file__, before="shift")
    tgi_stand_in.install(inside, "3.3.7")
    return nvml.env | {"PATH": f"{inside}{os.pathsep}{os.defpath}", "PORT": "80"}


def install_apptainer(folder, nvml):
    image_env = json.dumps(image_environment(folder, nvml))
    write_program(folder / "bin" / "apptainer", *PROGRAMS, "apptainer", image_env)


def _parse_run(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--init", action="store_true", required=True)
    for option in ("--name", "--shm-size", "--gpus", "--publish", "--network"):
        parser.add_argument(option)
    parser.add_argument("--entrypoint", default="text-generation-launcher")
    for option in ("--mount", "--env"):
        parser.add_argument(option, action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args(argv)


class DockerDaemon:
    """It puts `docker` in `folder`/bin. Closing it ends the containers that are left."""

    def __init__(self, folder, nvml):
        self.calls, self.pulled_at, self.containers = [], {}, {}
        self.networks = {}
        self.failing = set()
        """The verbs that fail."""
        self.has_other_pids = False
        self._uuids = [device.uuid for device in nvml.devices]
        self._image_env = image_environment(folder, nvml)
        address = f"stand-in-docker-{secrets.token_hex(8)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{address}")
        self._listener.listen()
        write_program(folder / "bin" / "docker", *PROGRAMS, "docker", address)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for name in list(self.containers):
            self._remove(name)

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, client.makefile() as lines, suppress(OSError):
            _, (out, err), *_ = socket.recv_fds(client, 1, 2)
            with os.fdopen(out, "w") as stdout, os.fdopen(err, "w") as stderr:
                request = json.loads(lines.readline())
                self.calls.append(argv := request["argv"])
                if argv[0] == "run":
                    status, text = self._run(_parse_run(argv[1:]), request["env"], stdout, client)
                elif argv[:2] == ["network", "create"] and "network" not in self.failing:
                    self.networks[argv[-1]] = argv[2:-1]
                    status, text = 0, ""
                else:
                    status, text = self._answer(argv[0], argv[-1])
                print(text, file=stderr if status else stdout)
            client.sendall(str(status).encode())

    def _answer(self, verb, name):
        if verb in self.failing:
            return 1, f"Error response from daemon: cannot {verb}"
        if verb == "version":
            return 0, "28.0.0"
        if verb == "network":
            return (0, "") if name in self.networks else (1, f"network {name} not found")
        if verb == "pull":
            self.pulled_at[name] = datetime.now(UTC)
        if verb in ("pull", "image"):
            pulled = self.pulled_at.get(name)  # each pull stands for another image
            return (0, f"sha256:{pulled.timestamp()}") if pulled else (1, f"No such image: {name}")
        if name not in self.containers:
            return 1, f"Error response from daemon: No such container: {name}"
        if verb == "rm":
            return 0, self._remove(name)
        return 0, os.getpid() if self.has_other_pids else self.containers[name].pid

    def _run(self, args, clients_env, output, client):
        env = dict(self._image_env)
        for name, equals, value in (each.partition("=") for each in args.env):
            env[name] = value if equals else clients_env[name]
        if "run" in self.failing or args.image not in self.pulled_at:
            return 125, "docker: Error response from daemon: could not select device driver"
        if "com.docker.network.bridge.enable_icc=false" not in self.networks.get(args.network, ()):
            return 125, "other containers could reach the server"
        if missing := programs.unmounted(args.mount, args.command, env):
            return 1, f"No such file or directory: {missing}"
        env["CUDA_VISIBLE_DEVICES"] = self._hosts_numbers(args.gpus, env["CUDA_VISIBLE_DEVICES"])
        port = args.command[-1]
        if args.publish != f"127.0.0.1:{port}:{port}" or "0.0.0.0" not in args.command:
            return 125, "the server could not be reached on the host's loopback alone"
        command = [args.entrypoint, *args.command]
        init = subprocess.Popen(
            [*PROGRAMS, "init", *command], env=env, stdout=output, stderr=output
        )
        self.containers[args.name] = init
        client.settimeout(0.02)
        while init.poll() is None:
            with suppress(TimeoutError):
                if not client.recv(16):
                    break  # the client is gone, and the container runs on
                init.terminate()
        return init.poll() or 0, ""

    def _hosts_numbers(self, gpus, visible):
        """Inside, only the given GPUs exist, numbered in the host's order."""
        given = programs.fields(gpus)["device"].split(",") if gpus else []
        inside = sorted(map(self._uuids.index, given))
        return ",".join(str(inside[int(index)]) for index in visible.split(",") if index)

    def _remove(self, name):
        init = self.containers.pop(name)
        if init.poll() is None:
            for process in [*psutil.Process(init.pid).children(recursive=True), init]:
                with suppress(psutil.Error):
                    process.kill()
            init.wait()
        return name
