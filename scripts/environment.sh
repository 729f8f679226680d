# Sourced by the other scripts: enters the checkout, and makes .venv if there is none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .venv/bin/pip ]; then
  found=""
  # The python3 that comes with macOS is too old, so try the versioned names too.
  for name in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11 python3.10}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      found=$name
      break
    fi
  done
  if [ -z "$found" ]; then
    echo "mlx-mlm needs Python 3.10 or newer. Install one, or name it: PYTHON=/path/to/python $0" >&2
    exit 1
  fi
  "$found" -m venv .venv
fi

# install [EXTRAS]: put the project into .venv, unless it is there already for this pyproject.toml.
install() {
  local stamp=".venv/installed${1:+-$1}"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing mlx-mlm${1:+[$1]} into .venv" >&2
    .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
  fi
}
