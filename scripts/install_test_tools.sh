#!/usr/bin/env bash
# Installs the programs that some tests drive: from Debian as root, and from conda-forge in .tools.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
command -v chromium >/dev/null || missing+=(chromium)
command -v slurmctld >/dev/null || missing+=(slurmctld slurmd slurm-client munge)
if ((${#missing[@]})); then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
fi

[ -x .tools/bin/kube-apiserver ] ||
  micromamba create --quiet --yes --prefix "$PWD/.tools" --channel conda-forge \
    actionlint etcd kubernetes-client kubernetes-server
