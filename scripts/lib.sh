# shellcheck shell=bash
# Shared by the scripts, which run from the top of the tree.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/slacktide

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# need PROGRAM PACKAGE [PACKAGE_OUTSIDE_DEBIAN]: installs the package unless the program is on PATH.
need() {
  command -v "$1" >/dev/null && return
  local other=${3:-$2}
  echo "$1 is not on PATH: installing it with the system's package manager." >&2
  if command -v apt-get >/dev/null; then
    as_root apt-get update -qq && as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$2"
  elif command -v dnf >/dev/null; then
    as_root dnf install -y "$other"
  elif command -v pacman >/dev/null; then
    as_root pacman -S --needed --noconfirm "$other"
  elif command -v apk >/dev/null; then
    as_root apk add "$other"
  elif command -v brew >/dev/null; then
    brew install "$other"
  else
    echo "No known package manager is here. Install $1 and run this again." >&2
    return 1
  fi >&2
}

need_server() {
  [ -n "${REDIS_SERVER:-}" ] || command -v valkey-server >/dev/null || need redis-server redis-server redis
}

# conda_bin PACKAGE VERSION: prints the folder that holds conda-forge's build of it.
conda_bin() {
  local prefix=$cache/$1-$2
  [ -x "$prefix/bin/$1" ] || micromamba create -q -y -p "$prefix" -c conda-forge "$1=$2" >&2 || return
  echo "$prefix/bin"
}

# Installs the packages of tests/clients/package.json.
use_node() {
  need npm npm
  [ -d tests/clients/node_modules ] || npm ci --prefix tests/clients --silent --no-audit --no-fund
}

# Puts a Python with the packages of scripts/requirements.txt first on PATH.
use_python() {
  need python3 python3
  [ -x "$cache/venv/bin/pip" ] || python3 -m venv "$cache/venv" || {
    need python3-venv python3-venv python3 && python3 -m venv "$cache/venv"
  }
  "$cache/venv/bin/pip" install -q -r scripts/requirements.txt
  PATH=$cache/venv/bin:$PATH
}
