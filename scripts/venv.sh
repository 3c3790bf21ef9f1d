# Sourced by the other scripts, from the top of the checkout.

# use_venv REQUIREMENT: install it in .venv, and put that first on PATH.
use_venv() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "kvscope needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
    exit 3
  fi
  [ -x .venv/bin/pip ] || "$python" -m venv .venv
  .venv/bin/pip install --quiet -e "$1"
  export PATH="$PWD/.venv/bin:$PATH"
}
