"""Does a kubelet's work outside Kubernetes: a Pod's own command, with folders for its volumes."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path


def run_pod(pod, config_maps, root, env, python):
    """Claims are folders under `root`, and `python` stands for the image's."""
    (container,) = pod["spec"]["containers"]
    places = {}
    for volume, mount in zip(pod["spec"]["volumes"], container["volumeMounts"], strict=True):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = root / (claim or f"{pod['metadata']['name']}/{volume['name']}")
        folder.mkdir(parents=True, exist_ok=True)
        source = config_maps.get(volume.get("configMap", {}).get("name"), {})
        for name, text in source.get("data", {}).items():
            (folder / name).write_text(text)
        for name, encoded in source.get("binaryData", {}).items():
            (folder / name).write_bytes(base64.b64decode(encoded))
        places[mount["mountPath"]] = str(folder)
    index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
    values = {each["name"]: each.get("value", index) for each in container["env"]}

    def here(text):
        text = re.sub(r"\$\$|\$\((\w+)\)", lambda found: values.get(found[1], "$"), text)
        mount = next((path for path in places if f"{text}/".startswith(f"{path}/")), None)
        return places[mount] + text.removeprefix(mount) if mount else text

    return subprocess.run(
        [python, *map(here, container["command"][1:])],
        cwd=here(container["workingDir"]),
        env=env | {name: here(value) for name, value in values.items()},
        capture_output=True,
        text=True,
    )


def kubectl_with_exec(folder, kubectl, root):
    """Writes a kubectl whose `exec` and `wait` need no kubelet. All else goes to the real one."""
    folder.mkdir()
    call = json.dumps([sys.executable, __file__, kubectl, str(root)])
    script = (
        f"#!{sys.executable}\nimport os, sys\nos.execv(sys.executable, {call} + sys.argv[1:])\n"
    )
    (folder / "kubectl").write_text(script)
    (folder / "kubectl").chmod(0o755)
    return folder


def _kubectl(real, root, *args):
    if "wait" in args:
        return
    if "exec" not in args:
        os.execv(real, [real, *args])
    verb = args.index("exec")
    asked = [real, *args[:verb], "get", "pod", args[verb + 1], "--output=json"]
    spec = json.loads(subprocess.check_output(asked))["spec"]
    claim = Path(root, spec["volumes"][0]["persistentVolumeClaim"]["claimName"])
    mount = spec["containers"][0]["volumeMounts"][0]["mountPath"]
    command = [word.replace(mount, str(claim)) for word in args[args.index("--") + 1 :]]
    os.execv(shutil.which(command[0]), command)


if __name__ == "__main__":
    _kubectl(*sys.argv[1:])
