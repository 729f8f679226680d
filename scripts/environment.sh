# Sourced by the other scripts: enters the checkout, and makes .venv if there is none. It must run in bash 3.2.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "$*" >&2
  exit 1
}

on_mac() {
  [ "$(uname -s)" = Darwin ]
}

is_recent() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

is_for_intel_macs() {
  on_mac && [ "$("$1" -c 'import platform; print(platform.machine())')" = x86_64 ]
}

check_mac() {
  local version
  # Under Rosetta, uname says x86_64 on Apple silicon too.
  if [ "$(uname -m)" != arm64 ] && [ "$(PATH=$PATH:/usr/sbin sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ]; then
    fail "This Mac has an Intel processor, and MLX needs Apple silicon (M1 or later). mlx-mlm also runs on Linux."
  fi
  version=$(SYSTEM_VERSION_COMPAT=0 sw_vers -productVersion)
  if [ "${version%%.*}" -lt 14 ]; then
    fail "This Mac has macOS $version, and MLX needs macOS 14 or newer. Update it in System Settings."
  fi
}

# refuse_intel_python NAME REMEDY
refuse_intel_python() {
  if [ "$(uname -m)" != arm64 ]; then
    echo "This terminal runs under Rosetta. Leave that first: arch -arm64 zsh" >&2
  fi
  fail "$1 is an Intel (x86_64) Python, which runs under Rosetta, and MLX needs one for Apple silicon (arm64). $2"
}

make_environment() {
  local name found="" intel=""
  # The python3 that comes with macOS is too old, so try the versioned names too.
  local names=(python3 python python3.14 python3.13 python3.12 python3.11 python3.10)
  if [ -n "${PYTHON:-}" ]; then
    names=("$PYTHON")
  fi
  for name in "${names[@]}"; do
    if ! is_recent "$name"; then
      continue
    elif is_for_intel_macs "$name"; then
      intel=${intel:-$(command -v "$name")}
    else
      found=$name
      break
    fi
  done
  if [ -z "$found" ] && [ -n "$intel" ]; then
    refuse_intel_python "$intel" "Install one from python.org, or name it: PYTHON=/path/to/python $0"
  elif [ -z "$found" ]; then
    fail "mlx-mlm needs Python 3.10 or newer. Install one, or name it: PYTHON=/path/to/python $0"
  fi
  # A new .venv stays only once an install has succeeded in it. One that was there before is never removed.
  if [ ! -e .venv ] && [ ! -L .venv ]; then
    unproven=$PWD/.venv
    trap 'if [ -n "$unproven" ]; then rm -rf "$unproven"; fi' EXIT
  fi
  "$found" -m venv .venv
}

# What a copy of the package is made from.
list_sources() {
  find mlx_mlm -type f ! -name '*.pyc' ! -name '.*' -exec cksum {} + | LC_ALL=C sort
}

# install [EXTRAS]: put the project into .venv, unless it is there already and up to date.
#
# A Mac gets a copy. An editable install rests on one .pth file, iCloud marks that as hidden, and Python then skips it.
install() {
  local stamp=".venv/installed${1:+-$1}" sources=""
  if on_mac; then
    sources=$(list_sources)
  fi
  if ! cmp -s pyproject.toml "$stamp" || [ "$sources" != "$(cat .venv/copied-sources 2>/dev/null)" ]; then
    echo "Installing mlx-mlm${1:+[$1]} into .venv" >&2
    if on_mac; then
      .venv/bin/pip install --quiet ".${1:+[$1]}"
    else
      .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
    fi
    echo "$sources" >.venv/copied-sources
    cp pyproject.toml "$stamp"
  fi
  unproven=""
}

if on_mac; then
  check_mac
fi
if [ ! -x .venv/bin/pip ]; then
  make_environment
elif is_for_intel_macs .venv/bin/python; then
  refuse_intel_python "$PWD/.venv/bin/python" "Remove .venv, and run $0 again."
fi
