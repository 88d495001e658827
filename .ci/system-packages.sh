#!/usr/bin/env bash
# Installs the programs that the tests run, unless they are here already.
set -euo pipefail

missing=()
need() { PATH="$PATH:/usr/sbin:/sbin" command -v "$1" >/dev/null || missing+=("${2:-$1}"); }
need chromium
need ip iproute2
need openssl
need docker-compose
need systemd-analyze systemd
[ ${#missing[@]} -gt 0 ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "The tests need these programs; install them with your package manager: ${missing[*]}"
  exit 1
fi
echo "Installing for the tests: ${missing[*]}"
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" fonts-dejavu-core >/dev/null
