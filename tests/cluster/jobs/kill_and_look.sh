#!/bin/bash
# Kills the script or the controller of a busy run, then lists what each node has left. Usage: kill_and_look.sh VICTIM
set -eu

look() {
    srun --overlap -N3 -n3 --ntasks-per-node=1 bash -c \
        'ls -A /dev/shm; find /var/tmp -name "*-staged" -o -type s -not -path "*/slurmd/*"; cat /proc/[0-9]*/comm 2>/dev/null; true' |
        grep -v -x -E 'bash|cat|grep|slurmd|slurm_script|kill_and_look.s' | sort || true
}

look >idle
WITH_LAMMPS=1 "$python" "$root/tests/scripts/everything_at_once.py" &
until [[ -e up ]]; do
    kill -0 $!
    sleep 0.2
done
read -r script fork <up || true
look >busy
keeper=$(ps -o pid= --ppid "$script" | grep -v -w "$fork" | tr -d ' ')
controller=$(ps -o pid= --ppid "$keeper" | head -1 | tr -d ' ')
kill -9 "${!1}"
wait "$script" && exit 1
kill -9 "$fork"
for _ in {1..40}; do
    look >left
    cmp -s idle left && break
    sleep 1
done
