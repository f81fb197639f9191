# SPDX-License-Identifier: GPL-2.0
# Reports from below this project that do not fail a test, each by its exact signature.
#   match:  the first pattern must be found in the report's first line, and each other one anywhere in it
#   module: c, if it is excused only in a guest that runs the C module
#   reason: why it is not ours

- match: ['possible circular locking dependency', 'rds_trans_sem', 'rds_ib_laddr_check']
  module: c
  reason: The C module destroys a CM id under rds_trans_sem, which its CM handler also takes.

- match: ['make_send_cqe: non-flush error status = \d+$']
  reason: rxe logs every failed request at error level, and many tests make requests fail.

- match: ['do_complete: non-flush error status = 2$']
  reason: The test peer's process is killed with its receives posted, and a frame can land after their region has gone.

- match: ["^rds_rdma: `.*' invalid for parameter `"]
  reason: The module loader logs a bad parameter at error level.

- match: ['SOFTIRQ-safe -> SOFTIRQ-unsafe lock order detected', 'clock-AF_INET.* at: inet_child_forget', 'siw_(qp|cm)_llp_data_ready']
  reason: siw takes a TCP socket's callback lock with softirqs on, which conflicts with closing a TCP listener on waiting connections.

- match: ['inconsistent lock state', 'lock\(clock-AF_INET\)', '_raw_read_lock\S*\n(.*\? .*\n)*[^?\n]* siw_cm_llp_data_ready']
  reason: The same fault of siw, where lockdep meets its two halves in the other order.

- match: ['unreferenced object', 'kmemdup\S*\n.* cm_event_handler\S* \[iw_cm\]\n.* siw_proc_mpareq']
  reason: iw_cm does not free the private data of a connection request that it drops because the listener is closing.
