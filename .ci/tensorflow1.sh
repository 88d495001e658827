#!/usr/bin/env bash
# Makes .venv-tf1 for the tests against TensorFlow 1.15, which needs Python 3.7 on x86-64.
set -euo pipefail

for python in python3.7 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.7*/bin/python; do
  # A pyenv shim is on PATH even when its version is not selected, so try to run each.
  if "$python" -c 'import platform, sys; sys.exit(platform.machine() != "x86_64")' 2>/dev/null; then
    "$python" -m venv .venv-tf1
    .venv-tf1/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r .ci/requirements-tf1.txt
    touch .venv-tf1/done
    exit
  fi
done
echo "No Python 3.7 for x86-64 was found, so the tests against TensorFlow 1.15 will be skipped."
