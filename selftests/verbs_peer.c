// SPDX-License-Identifier: GPL-2.0
/*
 * The verbs and CM calls of the test peer, as a library for lib/verbs.py.
 * It moves opaque frames and knows nothing of RDS or SDP. Failures are NULL or
 * -1, with errno set.
 */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

#define RESOLVE_MS 10000
#define RECEIVES 64
#define RECEIVE_BYTES (72 * 1024)
#define SEND_BYTES (256 * 1024)
#define MEMORY_BYTES(receives) (SEND_BYTES + (size_t)(receives) * RECEIVE_BYTES)

struct endpoint {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	/* The send buffer, then the receive buffers. */
	char *memory;
	/* The caller's memory, for RDMA reads by either end. */
	struct ibv_mr *shared;
};

struct event {
	int type;
	int status;
	int length;
	unsigned char data[256];
	/* For a connect request, the new endpoint. */
	struct endpoint *request;
};

void peer_close(struct endpoint *end)
{
	int error = errno;

	if (end->id && end->id->qp) {
		rdma_disconnect(end->id);
		rdma_destroy_qp(end->id);
	}
	if (end->mr)
		ibv_dereg_mr(end->mr);
	if (end->shared)
		ibv_dereg_mr(end->shared);
	if (end->id)
		rdma_destroy_id(end->id);
	if (end->channel)
		rdma_destroy_event_channel(end->channel);
	free(end->memory);
	free(end);
	errno = error;
}

/* Each endpoint has a channel of its own, so that its events can be ignored. */
static struct endpoint *new_endpoint(struct rdma_cm_id *request)
{
	struct endpoint *end = calloc(1, sizeof(*end));

	if (!end)
		return NULL;
	end->id = request;
	end->channel = rdma_create_event_channel();
	if (end->channel && !(request ? rdma_migrate_id(request, end->channel) :
					rdma_create_id(end->channel, &end->id,
						       NULL, RDMA_PS_TCP)))
		return end;
	peer_close(end);
	return NULL;
}

static int parse(const char *host, const char *port,
		 struct sockaddr_storage *address)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
	struct addrinfo *found;

	if (getaddrinfo(host, port, &hints, &found)) {
		errno = EINVAL;
		return -1;
	}
	memcpy(address, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return 0;
}

/* Returns 1 with an event, and 0 if none came in time. */
int peer_event(struct endpoint *end, int milliseconds, struct event *out)
{
	struct pollfd ready = { .fd = end->channel->fd, .events = POLLIN };
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	int count = poll(&ready, 1, milliseconds);

	if (count <= 0)
		return count;
	if (rdma_get_cm_event(end->channel, &event))
		return -1;
	*out = (struct event){ .type = event->event, .status = event->status };
	if (event->param.conn.private_data) {
		out->length = event->param.conn.private_data_len;
		memcpy(out->data, event->param.conn.private_data, out->length);
	}
	id = event->id;
	rdma_ack_cm_event(event);
	if (out->type != RDMA_CM_EVENT_CONNECT_REQUEST)
		return 1;
	out->request = new_endpoint(id);
	return out->request ? 1 : -1;
}

static int await(struct endpoint *end, int type)
{
	struct event event;

	if (peer_event(end, 2 * RESOLVE_MS, &event) == 1 && event.type == type)
		return 0;
	errno = EHOSTUNREACH;
	return -1;
}

struct endpoint *peer_listen(const char *host, const char *port)
{
	struct endpoint *end = new_endpoint(NULL);
	struct sockaddr_storage address;

	if (end && (parse(host, port, &address) ||
		    rdma_bind_addr(end->id, (struct sockaddr *)&address) ||
		    rdma_listen(end->id, 128))) {
		peer_close(end);
		return NULL;
	}
	return end;
}

struct endpoint *peer_resolve(const char *from, const char *to,
			      const char *port)
{
	struct endpoint *end = new_endpoint(NULL);
	struct sockaddr_storage source, target;

	if (end && (parse(from, "0", &source) || parse(to, port, &target) ||
		    rdma_resolve_addr(end->id, (struct sockaddr *)&source,
				      (struct sockaddr *)&target, RESOLVE_MS) ||
		    await(end, RDMA_CM_EVENT_ADDR_RESOLVED) ||
		    rdma_resolve_route(end->id, RESOLVE_MS) ||
		    await(end, RDMA_CM_EVENT_ROUTE_RESOLVED))) {
		peer_close(end);
		return NULL;
	}
	return end;
}

static int from_verbs(int error)
{
	errno = error;
	return error ? -1 : 0;
}

static int post_receive(struct endpoint *end, uint64_t slot)
{
	struct ibv_sge piece = {
		.addr = (uintptr_t)end->memory + MEMORY_BYTES(slot),
		.length = RECEIVE_BYTES,
		.lkey = end->mr->lkey,
	};
	struct ibv_recv_wr request = { .wr_id = slot,
				       .sg_list = &piece,
				       .num_sge = 1 };
	struct ibv_recv_wr *failed;

	return from_verbs(ibv_post_recv(end->id->qp, &request, &failed));
}

/* Makes the queue pair and posts its receives. */
int peer_prepare(struct endpoint *end, int receives)
{
	struct ibv_qp_init_attr attributes = {
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = 4,
			 .max_recv_wr = RECEIVES,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
	};

	if (receives < 0 || receives > RECEIVES)
		return from_verbs(EINVAL);
	end->memory = malloc(MEMORY_BYTES(receives));
	if (!end->memory || rdma_create_qp(end->id, NULL, &attributes))
		return -1;
	end->mr = ibv_reg_mr(end->id->pd, end->memory, MEMORY_BYTES(receives),
			     IBV_ACCESS_LOCAL_WRITE);
	if (!end->mr)
		return -1;
	for (int slot = 0; slot < receives; slot++)
		if (post_receive(end, slot))
			return -1;
	return 0;
}

static struct rdma_conn_param parameters(const void *data, int length)
{
	return (struct rdma_conn_param){ .private_data = length ? data : NULL,
					 .private_data_len = length,
					 .responder_resources = 1,
					 .initiator_depth = 1,
					 .retry_count = 7,
					 .rnr_retry_count = 7 };
}

int peer_connect(struct endpoint *end, const void *data, int length)
{
	struct rdma_conn_param offer = parameters(data, length);

	return rdma_connect(end->id, &offer);
}

int peer_accept(struct endpoint *end, const void *data, int length)
{
	struct rdma_conn_param answer = parameters(data, length);

	return rdma_accept(end->id, &answer);
}

int peer_reject(struct endpoint *end, const void *data, int length)
{
	return rdma_reject(end->id, length ? data : NULL, length);
}

/* The one send buffer is busy until peer_sent() has returned other than 0. */
int peer_send(struct endpoint *end, const void *data, int length)
{
	struct ibv_sge piece = { .addr = (uintptr_t)end->memory,
				 .length = length,
				 .lkey = end->mr->lkey };
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND,
				       .send_flags = IBV_SEND_SOLICITED,
				       .sg_list = &piece,
				       .num_sge = length > 0 };
	struct ibv_send_wr *failed;

	if (length < 0 || length > SEND_BYTES)
		return from_verbs(EMSGSIZE);
	memcpy(end->memory, data, length);
	return from_verbs(ibv_post_send(end->id->qp, &request, &failed));
}

/* A write of nothing, which only the device sees. It ends as a send does. */
int peer_nudge(struct endpoint *end)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE };
	struct ibv_send_wr *failed;

	return from_verbs(ibv_post_send(end->id->qp, &request, &failed));
}

/* Once for each endpoint. The memory must outlive it. */
int peer_share(struct endpoint *end, void *memory, int length, uint32_t *key)
{
	end->shared =
		ibv_reg_mr(end->id->pd, memory, length,
			   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
				   IBV_ACCESS_REMOTE_READ);
	if (!end->shared)
		return -1;
	*key = end->shared->rkey;
	return 0;
}

/* Reads to the start of the shared memory. It ends as a send does. */
int peer_read(struct endpoint *end, uint64_t address, uint32_t key, int length)
{
	struct ibv_sge piece = { .addr = (uintptr_t)end->shared->addr,
				 .length = length,
				 .lkey = end->shared->lkey };
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_READ,
				       .sg_list = &piece,
				       .num_sge = 1,
				       .wr.rdma = { address, key } };
	struct ibv_send_wr *failed;

	return from_verbs(ibv_post_send(end->id->qp, &request, &failed));
}

static int completed(struct ibv_cq *queue, struct ibv_wc *completion)
{
	int count = ibv_poll_cq(queue, 1, completion);

	if (count < 0 || (count && completion->status != IBV_WC_SUCCESS))
		return from_verbs(ECONNRESET);
	return count;
}

int peer_sent(struct endpoint *end)
{
	struct ibv_wc completion;

	return completed(end->id->send_cq, &completion);
}

/* Returns 1 with a frame of at most RECEIVE_BYTES, and 0 if none is waiting. */
int peer_receive(struct endpoint *end, void *data, int *length)
{
	struct ibv_wc completion;
	int count = completed(end->id->recv_cq, &completion);

	if (count <= 0)
		return count;
	*length = completion.byte_len;
	memcpy(data, end->memory + MEMORY_BYTES(completion.wr_id), *length);
	/* If the connection has ended, the next poll says so. */
	post_receive(end, completion.wr_id);
	return 1;
}
