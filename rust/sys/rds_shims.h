/* SPDX-License-Identifier: GPL-2.0 */
/* The parts of the RDS core's interface that Rust cannot use directly, and our tracepoints. */
#ifndef RDMA_ULP_RDS_SHIMS_H
#define RDMA_ULP_RDS_SHIMS_H

#include "rds.h"

#include "rds_trace.h"

void ulp_rds_set_bit(unsigned int bit, unsigned long *word);
void ulp_rds_queue_work(struct rds_connection *conn, struct delayed_work *work, unsigned long delay);
void ulp_rds_prepare_report(struct rds_message *message, bool atomic, bool failed);
bool ulp_rds_socket_is_filling(struct rds_message *message);
void ulp_rds_stamp_arrival(struct rds_incoming *incoming);
struct net *ulp_rds_net(struct rds_connection *conn);

void ulp_rds_trace_cm(const struct rds_connection *conn, const char *event, size_t len, int status);
void ulp_rds_trace_state(const struct rds_connection *conn, const char *state, size_t len, int status);
void ulp_rds_trace_drop(const struct rds_connection *conn, const char *reason, size_t len, int status);
void ulp_rds_trace_post(const struct rds_connection *conn, bool send, u32 requests);
void ulp_rds_trace_completion(const struct rds_connection *conn, bool send, u32 requests);

#endif
