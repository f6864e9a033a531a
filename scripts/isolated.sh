#!/bin/sh
# isolated.sh COMMAND...
# Run a command in namespaces of its own: no network but a private loopback, a hosts file that it may
# edit ($HOSTS_FILE), and no process that outlives it. It needs Linux, and no privileges.
set -eu

if [ "$1" != --inside ]; then
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    HOSTS_FILE=$folder/hosts unshare --map-root-user --net --uts --pid --mount-proc --kill-child "$0" --inside "$@"
    exit
fi
shift

PATH=$PATH:/usr/sbin:/sbin ip link set lo up
hostname localhost
echo "127.0.0.1 localhost" >"$HOSTS_FILE"
echo "multi on" >"$HOSTS_FILE.conf"  # a name may have several addresses
mount --bind "$HOSTS_FILE" /etc/hosts
RESOLV_HOST_CONF=$HOSTS_FILE.conf "$@"
