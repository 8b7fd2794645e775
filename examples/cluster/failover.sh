#!/usr/bin/env bash
# Takes replicated-log.c through a cut link, a crashed node and its return, and checks every entry:
#
#     softverbs run --nodes 3 --strict -- examples/cluster/failover.sh
set -euo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cc -o "$work/log" "$(dirname "$0")/replicated-log.c" -lrdmacm -libverbs -pthread

follow() { softverbs on "$1" "$work/log" follow "$work/$1" & }

await() {
    until grep -qx "$1" "$work/said"; do
        kill -0 "$leader"
        sleep 0.05
    done
}

append() {
    seq -f "entry %g" "$1" "$2" | tee -a "$work/expected" >&3
    await "committed entry $2"
}

follow node2
follow node3
mkfifo "$work/input"
"$work/log" lead node2 node3 >"$work/said" <"$work/input" &
leader=$!
exec 3>"$work/input"
append 1 100
for node in node2 node3; do
    until "$work/log" show "$work/$node" | cmp -s - "$work/expected"; do sleep 0.05; done
done

echo "cutting the link to node2"
softverbs fault partition,node=node1,peer=node2
append 101 200
await "lost node2"
softverbs fault clear

echo "crashing node3"
softverbs fault crash,node=node3
append 201 300
await "lost node3"

echo "starting node3 again"
softverbs fault start,node=node3
follow node3 3>&-
append 301 400

exec 3>&-
wait "$leader"
for node in node2 node3; do
    "$work/log" show "$work/$node" | cmp - "$work/expected"
    echo "$node has all $(wc -l <"$work/expected") entries"
done
