/* SPDX-License-Identifier: GPL-2.0 */
/* What both samples need: an address, and a socket on the RDMA transport. */
#ifndef RDS_SAMPLE_H
#define RDS_SAMPLE_H

#include <arpa/inet.h>
#include <err.h>
#include <linux/rds.h>
#include <stdlib.h>
#include <sys/socket.h>

static inline struct sockaddr_in parse_address(const char *host,
					       const char *port)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	char *end;
	long number = strtol(port, &end, 10);

	if (inet_pton(AF_INET, host, &address.sin_addr) != 1)
		errx(2, "%s is not an IPv4 address", host);
	if (!*port || *end || number < 0 || number > 65535)
		errx(2, "%s is not a port", port);
	address.sin_port = htons(number);
	return address;
}

/* RDS has no wildcard address: the address chooses the device. */
static inline int bound_socket(struct sockaddr_in address)
{
	int transport = RDS_TRANS_IB;
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);

	if (fd < 0)
		err(1, "socket (is rds_rdma loaded?)");
	/* Without this, RDS would fall back to TCP in silence. */
	if (setsockopt(fd, SOL_RDS, SO_RDS_TRANSPORT, &transport,
		       sizeof(transport)))
		err(1, "SO_RDS_TRANSPORT (is rds_rdma loaded?)");
	if (bind(fd, (struct sockaddr *)&address, sizeof(address)))
		err(1, "bind (has the address an RDMA device?)");
	return fd;
}

#endif
