# SPDX-License-Identifier: GPL-2.0
# The boots of `make test`: the variables of `make run`, and the command. `seconds` is a rough duration.
# `make test TEST=name` takes the first boot that has the test.

- name: rxe
  seconds: 700
  variables: {GUESTS: 2, LINK: rxe, BUILD: test, RELAY: 1, APPEND: memmap=64M!512M, TIMEOUT: 3000}
  command: selftests/run.py

- name: siw
  seconds: 700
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

- name: icount
  variables: {GUESTS: 1, ICOUNT: 1, BUILD: production}
  command: selftests/run.py --link rxe --link siw connections.recovery_time regions.idle_link_*

# Each test takes about ten seconds on the debug kernel, so it is one for each kind of fault, most on one link.
# Both boots have two processors in all: with more than the host has cores, they spin while they wait for each other.
- name: debug
  seconds: 300
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, TIMEOUT: 3000}
  command: >
    selftests/run.py --link rxe --link siw
    connections.dropped_at_any_stage connections.creation_race@rxe connections.bind_while_accepting@rxe
    connections.own_address_dropped@rxe faults.rdma_cut_at_random faults.registering_while_dropped@rxe
    regions.same_buffer_again@siw atomics.plain@rxe pools.many_tasks@rxe
    credits.larger_than_window_extended@siw congestion.own_ports@rxe
    sdp_sockets.also_accept@rxe sdp_protocol.many_connections@rxe sdp_protocol.beside_rds@siw sdp_zero_copy.read_by_the_peer

- name: debug-pair
  seconds: 1500
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 1, MEMORY: 1536, BUILD: test, RELAY: 1, APPEND: kmemleak=on, TIMEOUT: 3000}
  command: >
    selftests/run.py --link rxe --link siw
    faults.each_step_of_connect faults.each_step_of_accept faults.each_step_of_refill@rxe faults.each_post_of_rdma@rxe
    faults.each_step_of_registration_*@rxe faults.each_step_of_a_read_sink@siw faults.thousands_*@rxe
    faults.ring_runs_empty_with_credits@siw
    devices.deleted_under_rdma devices.deleted_while_connecting@siw devices.idle_socket_*@rxe devices.absent_at_load@rxe
    unloading.while_the_peer_sends unloading.straight_after_a_drop@siw
    outages.teardown_during_loss@rxe outages.simultaneous_connect@rxe
    bad_frames.abandoned_message@siw bad_frames.noise@rxe extensions.broken_packs@rxe
    handshake.odd_reject_data@rxe handshake.unsupported_versions@siw
    regions.mapped_for_a_peer_that_is_down@rxe observing.poll_mode_workqueue@rxe
    sdp_faults.each_step_of_connecting@rxe sdp_faults.each_step_of_zero_copy@siw sdp_faults.reset_at_any_stage@rxe
    sdp_faults.device_deleted sdp_faults.unloaded_under_the_peer@rxe sdp_peer.bad_zero_copy@siw sdp_peer.noise@siw
    memory_leaks@siw
