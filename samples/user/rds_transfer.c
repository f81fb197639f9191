// SPDX-License-Identifier: GPL-2.0
/*
 * RDMA over RDS. The client lends a buffer. The server reads it, inverts every
 * byte and writes it back, with no copy on either host.
 *
 *   rds_transfer LOCAL PORT          serves one request
 *   rds_transfer LOCAL SERVER PORT   makes one, and checks the result
 */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "rds_sample.h"

#define LENGTH (256 * 1024)

static unsigned char buffer[LENGTH];

union control {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(struct rds_rdma_args))];
};

/* Sends a short text with one control message. */
static int send_with(int fd, struct sockaddr_in *to, const char *text, int type,
		     const void *value, size_t size)
{
	union control control = { .header = { .cmsg_len = CMSG_LEN(size),
					      .cmsg_level = SOL_RDS,
					      .cmsg_type = type } };
	struct iovec payload = { (void *)text, strlen(text) };
	struct msghdr message = { .msg_name = to,
				  .msg_namelen = sizeof(*to),
				  .msg_iov = &payload,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = CMSG_SPACE(size) };

	memcpy(CMSG_DATA(&control.header), value, size);
	return sendmsg(fd, &message, 0) < 0 ? -1 : 0;
}

/* Receives a control message of this type, and discards any payload. */
static void receive_with(int fd, struct sockaddr_in *from, int type,
			 void *value, size_t size)
{
	union control control;
	struct msghdr message = { .msg_name = from,
				  .msg_namelen = sizeof(*from),
				  .msg_control = &control,
				  .msg_controllen = CMSG_SPACE(size) };

	if (recvmsg(fd, &message, 0) < 0)
		err(1, "recvmsg");
	if (!CMSG_FIRSTHDR(&message) || control.header.cmsg_type != type)
		errx(1, "expected control message %d", type);
	memcpy(value, CMSG_DATA(&control.header), size);
}

/* The text reaches the client after the operation. */
static void transfer(int fd, struct sockaddr_in *client,
		     rds_rdma_cookie_t cookie, uint64_t flags, const char *text)
{
	struct rds_iovec local = { (uintptr_t)buffer, LENGTH };
	struct rds_rdma_args operation = {
		.cookie = cookie,
		.remote_vec = { 0, LENGTH },
		.local_vec_addr = (uintptr_t)&local,
		.nr_local = 1,
		.flags = flags | RDS_RDMA_NOTIFY_ME,
	};
	struct rds_rdma_notify outcome;
	struct sockaddr_in unused;

	if (send_with(fd, client, text, RDS_CMSG_RDMA_ARGS, &operation,
		      sizeof(operation)))
		err(1, "RDS_CMSG_RDMA_ARGS");
	receive_with(fd, &unused, RDS_CMSG_RDMA_STATUS, &outcome,
		     sizeof(outcome));
	if (outcome.status != RDS_RDMA_SUCCESS)
		errx(1, "the operation failed with status %d", outcome.status);
}

static void serve(int fd)
{
	struct sockaddr_in client;
	rds_rdma_cookie_t cookie;

	receive_with(fd, &client, RDS_CMSG_RDMA_DEST, &cookie, sizeof(cookie));
	transfer(fd, &client, cookie, RDS_RDMA_FENCE, "read");
	for (size_t at = 0; at < LENGTH; at++)
		buffer[at] = ~buffer[at];
	transfer(fd, &client, cookie, RDS_RDMA_READWRITE, "written");
}

static void expect(int fd, const char *text)
{
	char received[16] = "";

	if (recv(fd, received, sizeof(received) - 1, 0) < 0)
		err(1, "recv");
	if (strcmp(received, text))
		errx(1, "expected \"%s\" from the server", text);
}

static void ask(int fd, struct sockaddr_in server)
{
	struct rds_free_mr_args done = { .flags = RDS_RDMA_INVALIDATE };
	struct rds_get_mr_args region = {
		.vec = { (uintptr_t)buffer, LENGTH },
		.cookie_addr = (uintptr_t)&done.cookie,
	};

	for (size_t at = 0; at < LENGTH; at++)
		buffer[at] = at % 251;
	/* EAGAIN: the pool of regions is empty, or the connection is not up. */
	while (send_with(fd, &server, "invert", RDS_CMSG_RDMA_MAP, &region,
			 sizeof(region))) {
		if (errno != EAGAIN)
			err(1, "RDS_CMSG_RDMA_MAP");
		usleep(10000);
	}
	expect(fd, "read");
	expect(fd, "written");
	if (setsockopt(fd, SOL_RDS, RDS_FREE_MR, &done, sizeof(done)))
		err(1, "RDS_FREE_MR");
	for (size_t at = 0; at < LENGTH; at++)
		if (buffer[at] != (unsigned char)~(at % 251))
			errx(1, "byte %zu is wrong", at);
	printf("%d bytes verified\n", LENGTH);
}

int main(int argc, char **argv)
{
	if (argc == 3)
		serve(bound_socket(parse_address(argv[1], argv[2])));
	else if (argc == 4)
		ask(bound_socket(parse_address(argv[1], "0")),
		    parse_address(argv[2], argv[3]));
	else
		errx(2, "usage: rds_transfer LOCAL [SERVER] PORT");
	return 0;
}
