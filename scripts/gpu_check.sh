#!/usr/bin/env bash
# Checks kvscope on a GPU host that has Python with torch and Transformers, and may have no network.
#
#   scripts/gpu_check.sh prepare [PYTHON_VERSION [ARCH]]   on a connected machine: download the wheels
#   scripts/gpu_check.sh run [ARCHIVE]                     on the GPU host: check, and write the archive
#
# KVSCOPE_TEST_TORCH_PYTHON  the Python that has torch and Transformers (python3)
# KVSCOPE_CHECK_WHEELS       the folder of wheels (.gpu-check-wheels in the checkout)
# KVSCOPE_CHECK_SECONDS      the time for all steps together (440)
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheels=$(realpath -m "${KVSCOPE_CHECK_WHEELS:-$root/.gpu-check-wheels}")
limit_s=${KVSCOPE_CHECK_SECONDS:-440}
grace_s=15

prepare() {
    local version=${1:-3.12} arch=${2:-x86_64} platforms=() glibc
    for glibc in 1 2014 _2_{17..28}; do platforms+=(--platform "manylinux${glibc}_$arch"); done
    mkdir -p "$wheels" &&
        python3 "$root/scripts/gpu_check/requirements.py" >"$wheels/requirements.txt" &&
        python3 -m pip download --quiet --only-binary :all: --python-version "$version" \
            "${platforms[@]}" --dest "$wheels" --requirement "$wheels/requirements.txt" pip &&
        echo "$wheels has $(du -sh "$wheels" | cut -f1) of wheels for Python $version on $arch."
}

# step NAME MOST_SECONDS COMMAND...: keeps the command's output, and a line in summary.txt.
step() {
    local name=$1 most_s=$2 began=$SECONDS status=124 verdict=ok
    shift 2
    ((most_s = most_s < limit_s - began ? most_s : limit_s - began))
    if ((most_s > 0)); then
        # In the background, so that a signal to this script is handled at once.
        timeout --signal INT --kill-after "$grace_s" "$most_s" "$@" >"$results/$name.log" 2>&1 &
        running=$!
        wait "$running"
        status=$? running=
    fi
    case $status in
    0) ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict="FAILED: exit status $status" ;;
    esac
    printf '%-10s %4d s  %s\n' "$name" $((SECONDS - began)) "$verdict" | tee -a "$results/summary.txt"
    ((status == 0)) || { failed=1 && tail -n 25 "$results/$name.log" 2>/dev/null | cut -c 1-200; }
    return "$status"
}

finish() {
    trap '' INT TERM HUP
    if [[ $running ]]; then
        kill -INT "$running" && wait "$running"
        echo "FAILED: interrupted" | tee -a "$results/summary.txt"
    fi
    if tar -czf "$archive" -C "$work" gpu-check; then
        rm -rf "$work"
        echo "The results are in $archive. Unpack it, and run: kvscope report gpu-check/graphs"
    else
        failed=1
        echo "Cannot write $archive. The results are in $results" >&2
    fi
    exit "$failed"
}

run() {
    archive=$(realpath -m "${1:-gpu-check.tar.gz}") failed=0 running=
    work=$(mktemp -d) && results=$work/gpu-check && mkdir -p "$results" "${archive%/*}" || exit 3
    trap finish EXIT
    trap 'failed=1; exit' INT TERM HUP
    local torch_python=${KVSCOPE_TEST_TORCH_PYTHON:-python3} python=$work/venv/bin/python
    [[ $torch_python == */* ]] && torch_python=$(realpath -ms "$torch_python")
    export KVSCOPE_TEST_TORCH_PYTHON=$torch_python KVSCOPE_CACHE_DIR=$work/cache
    export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 COLUMNS=120
    cd "$root" || exit

    step nvidia-smi 20 nvidia-smi --query
    step versions 90 "$torch_python" scripts/gpu_check/versions.py
    if [[ ! -f $wheels/requirements.txt ]]; then
        echo "FAILED: $wheels has no wheels. Run '$0 prepare' on a connected machine first." |
            tee -a "$results/summary.txt"
        failed=1 && exit
    fi
    # kvscope gets an environment of its own, so that the engine keeps the host's libraries.
    local pip=("$wheels"/pip-*.whl)
    step venv 30 "$torch_python" -m venv --without-pip "$work/venv" || exit
    step install 60 "$python" -I "${pip[0]}/pip" install --isolated --no-index \
        --find-links "$wheels" --requirement "$wheels/requirements.txt" || exit

    step doctor 30 "$python" -m profiler doctor
    step tests 210 "$python" -m pytest -m gpu tests/gpu --verbose --showlocals --durations 0 \
        -p no:cacheprovider --basetemp "$results/tests" --junit-xml "$results/tests.xml"
    cp scripts/gpu_check/model.json "$results"
    sed "s|PYTHON|$torch_python|" scripts/gpu_check/graphs.yaml >"$results/graphs.yaml"
    # With --json, since the report's tables need pandas.
    step sweep "$limit_s" "$python" -m profiler run "$results/graphs.yaml" --json \
        --out "$results/graphs"
}

case ${1:-} in
prepare | run) "$@" ;;
*) sed -n '2,9s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
