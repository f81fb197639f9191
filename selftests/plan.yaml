# SPDX-License-Identifier: GPL-2.0
# The boots of `make test`: the variables of `make run`, and the command. `seconds` is a rough duration.
# `make test TEST=name` takes the first boot that has the test.

- name: rxe
  seconds: 500
  variables: {GUESTS: 2, LINK: rxe, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 1800}
  command: selftests/run.py

- name: siw
  seconds: 500
  variables: {GUESTS: 2, LINK: siw, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 1800}
  command: selftests/run.py

- name: mixed
  seconds: 300
  variables: {GUESTS: 2, MODULE: mixed, BUILD: test, TIMEOUT: 1800}
  command: selftests/run.py

- name: production
  seconds: 100
  variables: {GUESTS: 1, BUILD: production, TIMEOUT: 900}
  command: >
    selftests/run.py observing.no_fault_injection_in_production messages.sizes transfers.sizes_*
    connections.dropped_under_traffic programs.kernel_selftest programs.floor_sample

- name: workqueue
  seconds: 100
  variables: {GUESTS: 1, BUILD: test, TIMEOUT: 900}
  command: >
    selftests/run.py --link rxe --link siw --parameter poll_mode=workqueue
    messages.sizes messages.two_way acks congestion.both_ways_under_load credits.larger_than_window_*
    connections.dropped_* transfers.one_notification_each regions.use_once_* faults.rdma_cut_at_random

- name: icount
  variables: {GUESTS: 1, ICOUNT: 1, BUILD: production}
  command: selftests/run.py --link rxe --link siw connections.recovery_time regions.idle_link_*

- name: debug
  seconds: 700
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, BUILD: test, RELAY: 1, APPEND: kmemleak=on, TIMEOUT: 2400}
  command: >
    selftests/run.py --link rxe --link siw
    connections.dropped_at_any_stage connections.creation_race connections.bind_while_accepting
    faults.each_step_of_connect faults.each_step_of_accept faults.rdma_cut_at_random
    faults.registering_while_dropped bad_frames.dropped devices.deleted_under_rdma
    unloading.while_the_peer_sends memory_leaks
