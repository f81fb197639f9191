# SPDX-License-Identifier: GPL-2.0
# The boots of `make test`: the variables of `make run`, whose KERNEL is stock, and the command.
# `seconds` is a rough duration.
# `make test TEST=name` takes the first boot that has the test.
# Without KVM, a `slow` one runs only if BOOT= or TEST= asks for it.

- name: rxe
  seconds: 900
  variables: {GUESTS: 2, LINK: rxe, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 3000}
  command: selftests/run.py

- name: siw
  seconds: 900
  variables: {GUESTS: 2, LINK: siw, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 3000}
  command: selftests/run.py

- name: mixed
  seconds: 400
  variables: {GUESTS: 2, MODULE: mixed, BUILD: test, TIMEOUT: 1800}
  command: selftests/run.py

- name: production
  seconds: 100
  variables: {GUESTS: 1, BUILD: production, TIMEOUT: 900}
  command: >
    selftests/run.py observing.no_fault_injection_in_production messages.sizes transfers.sizes_*
    connections.dropped_under_traffic programs.kernel_selftest programs.floor_sample sdp_protocol.sizes

- name: workqueue
  seconds: 100
  variables: {GUESTS: 1, BUILD: test, TIMEOUT: 900}
  command: >
    selftests/run.py --link rxe --link siw --parameter poll_mode=workqueue
    messages.sizes messages.two_way acks congestion.both_ways_under_load credits.larger_than_window_*
    connections.dropped_* transfers.one_notification_each regions.use_once_* faults.rdma_cut_at_random
    sdp_protocol.sizes

- name: bounce
  seconds: 250
  variables: {GUESTS: 1, ADAPTER: generic, DMA: bounce, BUILD: test, TIMEOUT: 1800}
  command: >
    selftests/run.py --link rxe --link siw adapters dma messages.sizes messages.two_way transfers atomics
    regions.use_once_* connections.dropped_under_traffic sdp_protocol.sizes sdp_zero_copy
    sdp_namespaces.exclusive_mode

- name: bounce-c
  variables: {GUESTS: 1, ADAPTER: generic, DMA: bounce, MODULE: c}
  command: >
    selftests/run.py messages.sizes transfers.sizes_* transfers.page_edges_* dma.any_offset_and_length
    sending.refused_calls addresses.not_ours_to_bind addresses.other_namespace

- name: model-mlx5
  variables: {ADAPTER: mlx5, DMA: bounce, INTERRUPTS: hard, BUILD: test}
  command: &short-pass >
    selftests/run.py adapters dma messages.sizes atomics connections.dropped_under_traffic sdp_protocol.sizes

- name: model-bnxt_re
  variables: {GUESTS: 2, ADAPTER: bnxt_re, DMA: bounce, INTERRUPTS: hard, BUILD: test}
  command: *short-pass

- name: model-irdma
  variables: {ADAPTER: irdma, DMA: bounce, INTERRUPTS: late, BUILD: test}
  command: *short-pass

- name: model-hns
  variables: {ADAPTER: hns, DMA: bounce, INTERRUPTS: hard, BUILD: test}
  command: *short-pass

- name: model-erdma
  variables: {ADAPTER: erdma, DMA: bounce, INTERRUPTS: remote, BUILD: test}
  command: *short-pass

- name: model-cxgb4
  variables: {ADAPTER: cxgb4, DMA: bounce, INTERRUPTS: hard, BUILD: test}
  command: *short-pass

# The first test adds an iWARP device under a loaded module, when the connection manager sets up every listener again.
- name: no-ipv6
  variables: {GUESTS: 1, BUILD: production, APPEND: ipv6.disable=1}
  command: selftests/run.py iwarp.both_kinds_of_device messages.sizes sdp_protocol.beside_rds

- name: icount
  variables: {GUESTS: 1, ICOUNT: 1, BUILD: production}
  command: selftests/run.py --link rxe --link siw connections.recovery_time regions.idle_link_* bursts.flush_*

- name: little-memory
  variables: {GUESTS: 1, MEMORY: 512, BUILD: production, TIMEOUT: 900}
  command: selftests/run.py sdp_limits.fragmented

- name: slow-rxe
  seconds: 100
  variables: {GUESTS: 1, BUILD: test, SLOW_RXE: 1, TIMEOUT: 900}
  command: selftests/run.py slow_rxe

- name: kunit
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: kunit, APPEND: kunit.autorun=0, TIMEOUT: 600}
  command: selftests/kunit.py

# The debug boots choose tests by their tags and needs: see lib/registry.py. The first has only a sample.
# Between them the others have every test, and `memory_leaks` and `lockdep` run last on each link.
- name: debug
  seconds: 300
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, TIMEOUT: 3000}
  command: selftests/run.py --link rxe --link siw tag:sample-rxe@rxe tag:sample-siw@siw lockdep@siw

- name: dma-debug
  seconds: 100
  variables:
    {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, ADAPTER: generic, DMA: bounce, INTERRUPTS: hard,
     TIMEOUT: 3000}
  command: selftests/run.py --link rxe --link siw tag:sample-model dma.debug_checks_are_clean lockdep@siw

- name: debug-single
  slow: true
  seconds: 1500
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, APPEND: kmemleak=on, TIMEOUT: 12000}
  command: >
    selftests/run.py --link rxe --link siw
    --without 'needs:two guests' --without tag:closes-listener --without tag:closes-tcp-listener

# A reboot wipes what kmemleak and lockdep know, so on each link it comes first.
- name: debug-pair
  slow: true
  seconds: 3000
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, RELAY: 1, APPEND: kmemleak=on, TIMEOUT: 18000}
  command: >
    selftests/run.py --link rxe --link siw tag:reboots 'needs:two guests' memory_leaks lockdep
    --without tag:closes-listener --without tag:closes-tcp-listener

# On siw these can provoke its report in excused.yaml, after which lockdep is off. So it is asked only on rxe.
- name: debug-teardown
  slow: true
  seconds: 600
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, APPEND: kmemleak=on, TIMEOUT: 6000}
  command: selftests/run.py --link rxe --link siw tag:closes-listener memory_leaks@siw lockdep@rxe

# Never with siw: beside it these would always provoke that report.
- name: debug-like-tcp
  slow: true
  seconds: 300
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, APPEND: kmemleak=on, TIMEOUT: 3000}
  command: selftests/run.py tag:closes-tcp-listener memory_leaks lockdep
