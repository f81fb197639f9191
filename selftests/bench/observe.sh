#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage: observe.sh NAME COMMAND... Runs a row's client, under the tool that the end of its name asks for.
# What the tool finds goes to $SHARE/NAME.
set -euo pipefail
# One timer would fall in step with the messages. Several, with periods that are primes, sample as if at random.
TIMERS=(--event=cpu-clock/period={233327,263171,299993,337153,383777}/)
PROBES=/sys/kernel/tracing/kprobe_events

name=$1
shift
case $name in
*@samples)
	# The buffer holds a whole run, so perf sleeps through it.
	perf record --quiet --all-cpus --kernel-callchains -g "${TIMERS[@]}" --clockid realtime \
		--mmap-pages 16M --no-buildid --synth=task --no-bpf-event --output /tmp/found -- "$@"
	;;
*@events)
	mountpoint -q "${PROBES%/*}" || mount -t tracefs none "${PROBES%/*}"
	printf 'p:bench/%s\n' "send_doorbells rxe_post_send" "recv_doorbells rxe_post_recv" \
		"interrupts rdma_rxe:on_completion" >$PROBES
	perf stat --all-cpus --json-output --event 'bench:*,dma:dma_map_phys,dma:dma_map_sg' --output /tmp/found -- "$@"
	;;
*)
	exec "$@"
	;;
esac
install -D /tmp/found "$SHARE/$name"
