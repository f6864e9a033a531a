#!/bin/sh
# install.sh VENV OLDEST_PYTHON REQUIREMENT
# Install the checkout into VENV, which is made if it is missing and never deleted.
set -eu
venv=$1 oldest=$2 requirement=$3

# pip writes INSTALLER when it has finished a package, but takes an unfinished one for installed.
for package in "$venv"/lib/python*/site-packages/*.dist-info; do
    [ -e "$package/INSTALLER" ] || rm -rf "$package"
done

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(scripts/find_python.sh "$oldest")
    "$python" -m venv "$venv"
fi

echo "Installing Ekiden into $venv. The first time takes a minute or two." >&2
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt -e "$requirement"
