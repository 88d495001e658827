#!/usr/bin/env bash
# Checks that a probe's dependencies resolve to wheels on Windows and macOS. It installs and runs nothing.
set -euo pipefail

oldest=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
export MACOSX_DEPLOYMENT_TARGET=14.0  # the oldest that PyTorch has wheels for

for platform in x86_64-pc-windows-msvc aarch64-apple-darwin; do
  for version in "$oldest" "$(cat .python-version)"; do
    for extra in tensorflow torch; do
      .venv-minimum/bin/uv pip compile --quiet --python .venv-minimum/bin/python --only-binary :all: \
        --python-platform $platform --python-version "$version" --extra $extra pyproject.toml >/dev/null
      echo "[$extra] resolves for $platform on Python $version."
    done
  done
done
