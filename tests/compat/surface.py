"""Looks at kvscope as its users do: through `python -m profiler` and `import profiler` alone."""

import inspect
import io
import json
import os
import re
import runpy
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import profiler
from tests.support import tgi_stand_in, transformers_stand_in, vllm_stand_in
from tests.support.cli import Workspace
from tests.support.containers import write_program
from tests.support.nvml import StandInNvml

# The keys of these are data, such as a setting's name, and are no part of the format.
OPEN_MAPPINGS = {"effective_settings", "env", "explanation", "sources", "unknown"}
# An option opens a line of the help, which may be drawn in a box.
_OPTION_COLUMN = re.compile(r"^[│| *]{1,6}((?:-[\w-]+[ ,/]*)+)", re.M)


@contextmanager
def working_in(folder):
    """Make `folder` the working and home directory of a machine with stand-ins and no GPU."""
    programs = folder / "bin"
    write_program(programs / "vllm-stand-in", sys.executable, "-S", vllm_stand_in.__file__)
    write_program(programs / "hf-stand-in", sys.executable, "-S", transformers_stand_in.__file__)
    write_program(programs / "sbatch", "true", before="cat >/dev/null; echo 7")
    write_program(programs / "squeue", "true")
    write_program(programs / "docker", "false")
    write_program(programs / "apptainer", "false")
    tgi_stand_in.install(programs, "3.3.7")
    env = {
        "HOME": str(folder),
        "PATH": f"{programs}{os.pathsep}{os.defpath}",
        "KVSCOPE_CACHE_DIR": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "COLUMNS": "200",
    }
    with chdir(folder), mock.patch.dict(os.environ, env):
        yield folder


def kvscope(*args):
    """The command in this process, which is several times quicker than a child."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch("sys.argv", ["kvscope", *args]),
        mock.patch("signal.signal"),
        mock.patch.multiple("gc", set_threshold=mock.DEFAULT, freeze=mock.DEFAULT),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            runpy.run_module("profiler", run_name="__main__")
            status = 0
        except SystemExit as ending:
            status = ending.code or 0
    stdout, stderr = (each.buffer.getvalue().decode(errors="replace") for each in (out, err))
    return CompletedProcess(args, status, stdout, stderr)


def with_gpus(folder):
    """Only a child process sees the stand-in GPUs."""
    return Workspace(folder, StandInNvml.create(folder, count=2).env)


def options_of(command):
    """Each option in the help, and whether it takes a value."""
    done = kvscope(*command.split(), "--help")
    assert done.returncode == 0, done.stderr
    help_text = re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    names = re.findall(r"-[\w-]+", " ".join(_OPTION_COLUMN.findall(help_text)))
    # The parser misses a value before --help ends the call.
    return {
        name: "value" if kvscope(*command.split(), "--help", name).returncode else "flag"
        for name in names
    }


def leaves(value, path=""):
    """Yield each path in a JSON value with what is there, as in `.ranks[0].rank`."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from leaves(each, f"{path}.{key}")
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from leaves(each, f"{path}[{index}]")
    else:
        yield path, value


def keys_of(value, path=""):
    """Yield the path of each key at any depth, as in `.ranks[].rank`."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in OPEN_MAPPINGS:
                yield from keys_of(each, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for each in value:
            yield from keys_of(each, f"{path}[]")


def json_keys(rows):
    return sorted({key for row in rows for key in keys_of(row)})


def answer_to(line):
    """The exit code of a command line, and the keys of the JSON that it prints."""
    done = kvscope(*line.split())
    rows = map(json.loads, done.stdout.splitlines()) if "--json" in line else []
    return {"exit": done.returncode, "keys": json_keys(rows)}


def python_api():
    """The parameters of each public function, and the public bases of each error."""
    api = {}
    for name in profiler.__all__:
        public = getattr(profiler, name)
        if inspect.isclass(public):
            bases = [each.__name__ for each in public.__mro__[1:]]
            api[name] = {"bases": [each for each in bases if each in [*dir(profiler), "Exception"]]}
        else:
            parameters = inspect.signature(public).parameters.values()
            api[name] = {"parameters": [_described(each) for each in parameters]}
    return api


def _described(parameter):
    """Callers cannot see the name of `*args` or `**kwargs`."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return {"kind": parameter.kind.name}
    default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
    return {"kind": parameter.kind.name, "name": parameter.name} | default
