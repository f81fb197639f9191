# SPDX-License-Identifier: GPL-2.0
# The boots of `make test`: the variables of `make run`, whose KERNEL is stock, and the command.
# `seconds` is a rough duration.
# `make test TEST=name` takes the first boot that has the test.
# Without KVM, a `slow` one runs only if BOOT= or TEST= asks for it.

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

# Tests are slow on the debug kernel, so the first boot has only a sample of those for one guest, most on one link.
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
    sdp_limits.bound@rxe sdp_limits.cgroup@rxe receive_memory.unread_messages_empty@rxe region_limits.locked_memory@rxe
    unloading.with_files_open@rxe lockdep@siw

- name: debug-single
  slow: true
  seconds: 700
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, APPEND: kmemleak=on, TIMEOUT: 6000}
  command: >
    selftests/run.py --link rxe --link siw
    connections congestion credits acks.tail_* faults pools atomics.plain atomics.masked atomics.bad_target
    regions.same_buffer_again regions.mapped_* regions.largest regions.dead_once_* regions.outlives_reconnects
    regions.invalidated_* regions.only_the_* regions.use_once_* regions.bad_arguments regions.before_any_connection
    messages.page_edges transfers.page_edges_* transfers.cancelled_in_flight transfers.wrong_key_*
    addresses.link_local addresses.plain_ethernet addresses.not_ours_to_bind
    interfaces.info_* iwarp.both_kinds_of_device sdp_protocol.many_starved_streams
    bursts dead_addresses.hold_* receive_memory.unread_* region_limits sdp_limits sdp_options port_owners
    memory_leaks@siw lockdep@siw

# Never with siw: these would always provoke its report in excused.yaml, after which lockdep is off.
- name: debug-like-tcp
  slow: true
  variables: {GUESTS: 1, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, TIMEOUT: 1800}
  command: selftests/run.py sdp_like_tcp.scripted_connections sdp_like_tcp.scripted_endings sdp_like_tcp.scripted_data lockdep

# On siw, lockdep's verdict comes before the tests that close a listener under a connecting peer: see docs/testing.md.
- name: debug-teardown
  slow: true
  seconds: 700
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, APPEND: kmemleak=on, TIMEOUT: 6000}
  command: >
    selftests/run.py --link rxe --link siw
    sdp_faults.reset_at_any_stage sdp_faults.cut_at_random sdp_zero_copy.interrupted sdp_zero_copy.declined_or_cancelled
    lockdep@siw
    devices unloading sdp_faults.device_deleted sdp_faults.unloaded_under_the_peer
    memory_leaks@siw lockdep@rxe

# A reboot wipes what kmemleak and lockdep know, so on each link it comes first and they come last.
- name: debug-pair
  slow: true
  seconds: 2100
  variables: {GUESTS: 2, KERNEL: debug, CPUS: 2, MEMORY: 1536, BUILD: test, RELAY: 1, APPEND: kmemleak=on, TIMEOUT: 12000}
  command: >
    selftests/run.py --link rxe --link siw
    outages.peer_reboots sdp_faults.peer_reboots
    faults.each_* faults.own_delay_* faults.thousands_* faults.ring_runs_empty_* outages
    bad_frames handshake connections.peer_* extensions.broken_* extensions.incarnations
    credits.throttled_sender_is_idle credits.receive_memory_cap regions.mapped_for_a_peer_that_is_down
    transfers.cancelled interfaces.info_of_connections_that_are_not observing.poll_mode_workqueue
    iwarp.unlike_devices_do_not_connect iwarp.*passive_side* iwarp.odd_probe_notices tcp_ports
    sdp_faults.each_* sdp_faults.loss sdp_faults.peer_falls_silent sdp_faults.handshake_never_completes
    sdp_peer sdp_protocol.full_both_ways sdp_protocol.limits sdp_protocol.unread_data_*
    sdp_delivery dead_addresses.message_* dead_addresses.pongs_* receive_memory.p* bursts.memory_freed_*
    iwarp_ports sdp_addresses memory_leaks lockdep
