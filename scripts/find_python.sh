#!/bin/sh
# find_python.sh 3.MINOR
# Print a Python of that version or later: $PYTHON if it is set, or else one from PATH or pyenv.
set -eu
oldest=$1

if [ -n "${PYTHON:-}" ]; then
    set -- "$PYTHON"
else
    pyenv_versions=$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")/versions
    set -- python3 "python$oldest" "$pyenv_versions/$oldest".*/bin/python python3.12 python3.13
fi

# Each one is run, because a pyenv shim exists even for a version that is not active.
for python; do
    if "$python" -c "import sys; sys.exit(sys.version_info < (3, ${oldest#3.}))" 2>/dev/null; then
        echo "$python"
        exit
    fi
done
echo "This needs Python $oldest or later. Install it, or name it with PYTHON=/path/to/python." >&2
exit 1
