"""The stand-in `docker` and `apptainer` commands, and the init of a Docker container.

`docker` only talks to the daemon of this package, so killing it leaves its container running.
`apptainer` has no daemon, and becomes the container itself.
"""

import argparse
import csv
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def fields(option):
    return dict(field.partition("=")[::2] for field in next(csv.reader([option])))


def unmounted(mounts, command, env):
    """The host's files that the server would look for, and a real container would not have."""
    targets = []
    for mount in map(fields, mounts):
        if mount["type"] == "bind" and not Path(mount["source"]).is_dir():
            return [mount["source"]]
        targets.append(mount["destination"])
    needed = ("PYTHONPATH", "HF_HUB_CACHE", "SHARD_UDS_PATH", "TRITON_CACHE_DIR")
    paths = [*command, *(env[name] for name in needed if name in env)]
    return [p for p in paths if p.startswith("/") and not any(map(Path(p).is_relative_to, targets))]


def docker(address, *argv):
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(f"\0{address}")
        socket.send_fds(daemon, [b"!"], [1, 2])
        daemon.sendall(json.dumps({"argv": argv, "env": dict(os.environ)}).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: daemon.sendall(b"TERM\n"))
        sys.exit(int(daemon.recv(16) or 125))


def init(*command):
    # This container has no network of its own, so its server is moved to loopback.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen([word.replace("0.0.0.0", "127.0.0.1") for word in command])
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    for stat in Path("/proc").glob("[0-9]*/stat"):  # a container's processes end with its init
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)
    sys.exit(status)


def apptainer(image_env, verb, *argv):
    if verb == "version":
        return print("1.4.0")
    if verb == "pull":
        return Path(argv[0]).write_text(argv[1])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for switch in ("--cleanenv", "--no-eval", "--nv"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--pwd")
    parser.add_argument("--mount", action="append", default=[])
    parser.add_argument("image", type=argparse.FileType())
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args(argv)
    env = ({} if args.cleanenv else os.environ.copy()) | json.loads(image_env)
    prefix = "APPTAINERENV_"
    env |= {k.removeprefix(prefix): v for k, v in os.environ.items() if k.startswith(prefix)}
    env |= {} if args.nv else {"CUDA_VISIBLE_DEVICES": ""}
    if missing := unmounted(args.mount, args.command, env):
        sys.exit(f"FATAL: no such file or directory: {missing}")
    command = args.command if verb == "exec" else ["text-generation-launcher", *args.command]
    return os.execvpe(command[0], command, env)


if __name__ == "__main__":
    {"docker": docker, "init": init, "apptainer": apptainer}[sys.argv[1]](*sys.argv[2:])
