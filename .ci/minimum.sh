#!/usr/bin/env bash
# Builds .venv-minimum: the oldest supported Python, with every dependency at its declared lower bound.
set -euo pipefail

version=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
bin=.venv-minimum/bin

if [ ! -x $bin/uv ]; then
  for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python ""; do
    [ -n "$python" ] || { echo "make test-minimum needs Python $version, as python$version on PATH or in pyenv."; exit 1; }
    # A pyenv shim is on PATH even when its version is not selected, so try to run each.
    if "$python" -c '' 2>/dev/null; then break; fi
  done
  "$python" -m venv .venv-minimum
  $bin/python -m pip install --quiet --disable-pip-version-check uv
fi

echo "Installing the lower bounds into .venv-minimum, which downloads about 3 GB the first time."
$bin/python .ci/lower_bounds.py >.venv-minimum/requirements.txt
$bin/uv pip install --quiet --python $bin/python --only-binary :all: -r .venv-minimum/requirements.txt
$bin/uv pip install --quiet --python $bin/python --no-deps -e .
