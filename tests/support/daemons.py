"""Real schedulers on loopback: a one-node Slurm, and Kubernetes' API server and job controller."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from profiler.capture.process import KeptProcess
from profiler.capture.server import free_ports
from tests.support.nvml.waiting import wait_until
from tests.support.tools import lacking, tool

SLURM_GPUS = 4
_SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=200000 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=other Nodes=ALL State=UP
"""


@contextmanager
def _daemons():
    """Yields a folder, and a function that starts a program which ends with the context."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvscope-test-")))
        folder.chmod(0o755)

        def start(program, *args, env=os.environ):
            log = f"{folder}/{program}.log"
            command = ["sh", "-c", 'exec "$@" >"$0" 2>&1', log, tool(program), *map(str, args)]
            stack.enter_context(stack.enter_context(KeptProcess(command, env, 3)).output)

        yield folder, start


def output(*command, env=None, **options):
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, **options
    )
    return done.stdout.strip()


def _logs(folder):
    return "\n".join(path.read_text()[-1500:] for path in folder.glob("*.log"))


@contextmanager
def slurm():
    """Yields the variables that lead Slurm's commands to it. Its GPUs are links to /dev/null."""
    host = socket.gethostname().partition(".")[0]
    if os.geteuid() != 0:
        lacking("slurmd needs root")
    if not socket.gethostbyname(host).startswith("127."):
        lacking(f"Slurm would listen beyond loopback, since {host} does not resolve to it")
    with _daemons() as (folder, start):
        for index in range(SLURM_GPUS):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{SLURM_GPUS - 1}]\n")
        conf = _SLURM_CONF.format(host=host, folder=folder, ports=free_ports(2), gpus=SLURM_GPUS)
        (folder / "slurm.conf").write_text(conf)
        env = {"SLURM_CONF": str(folder / "slurm.conf")}
        subprocess.run([tool("mungekey"), "--create", f"--keyfile={folder}/key"], check=True)
        files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        assert wait_until((folder / "munge.socket").exists), _logs(folder)
        for daemon in ("slurmctld", "slurmd"):
            start(daemon, "-D", env=os.environ | env)
        assert wait_until(lambda: "idle" in output(tool("sinfo"), env=env)), _logs(folder)
        yield env


@contextmanager
def kubernetes():
    """Yields the variables that lead kubectl to it. It has no kubelet, so Pods never start."""
    with _daemons() as (folder, start):
        store, peers, api = (f"127.0.0.1:{port}" for port in free_ports(3))
        token = secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        subprocess.run([tool("openssl"), "genrsa", "-out", folder / "key", "2048"], check=True)
        start(
            "etcd",
            *(f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{peers}"),
            *(f"--{kind}-client-urls=http://{store}" for kind in ("listen", "advertise")),
        )
        start(
            "kube-apiserver",
            *(f"--etcd-servers=http://{store}", f"--secure-port={api.partition(':')[2]}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--authorization-mode=RBAC"),
            *(f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"),
            "--service-account-issuer=https://localhost",
            *(f"--service-account-{kind}-file={folder}/key" for kind in ("key", "signing-key")),
        )
        cluster = {"server": f"https://{api}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "config").write_text(json.dumps(config))
        kubectl = Path(tool("kubectl"))
        env = {
            "KUBECONFIG": str(folder / "config"),
            "KUBECACHEDIR": str(folder / "cache"),
            "PATH": f"{kubectl.parent}{os.pathsep}{os.environ['PATH']}",
        }
        is_ready = wait_until(lambda: output(kubectl, "get", "--raw=/readyz", env=env) == "ok", 120)
        assert is_ready, _logs(folder)
        start(
            "kube-controller-manager",
            *(f"--kubeconfig={folder}/config", "--leader-elect=false", "--secure-port=0"),
            "--controllers=job,serviceaccount,garbagecollector",
        )
        yield env
