// SPDX-License-Identifier: GPL-2.0
/*
 * Messages over RDS. There is no connect() or accept(): the kernel keeps one
 * reliable connection between the two hosts, whatever sockets use it.
 *
 *   rds_echo LOCAL PORT          echoes messages until an empty one comes
 *   rds_echo LOCAL SERVER PORT   sends messages, and checks their echoes
 */
#include <stdio.h>
#include <string.h>

#include "rds_sample.h"

#define LARGEST 65536

static char sent[LARGEST], received[LARGEST];

static void send_to(int fd, const void *data, size_t length,
		    const struct sockaddr_in *to)
{
	if (sendto(fd, data, length, 0, (const struct sockaddr *)to,
		   sizeof(*to)) < 0)
		err(1, "sendto");
}

static size_t receive_from(int fd, struct sockaddr_in *from)
{
	socklen_t from_length = sizeof(*from);
	ssize_t length = recvfrom(fd, received, sizeof(received), 0,
				  (struct sockaddr *)from, &from_length);

	if (length < 0)
		err(1, "recvfrom");
	return length;
}

static void serve(int fd)
{
	struct sockaddr_in client;
	size_t length;

	while ((length = receive_from(fd, &client)))
		send_to(fd, received, length, &client);
}

static void ask(int fd, struct sockaddr_in server)
{
	struct sockaddr_in from;
	int count = 0;

	for (size_t length = 1; length <= LARGEST; length *= 2, count++) {
		for (size_t at = 0; at < length; at++)
			sent[at] = at % 251 + count;
		send_to(fd, sent, length, &server);
		if (receive_from(fd, &from) != length ||
		    memcmp(sent, received, length))
			errx(1, "the echo of %zu bytes differs", length);
	}
	send_to(fd, NULL, 0, &server);
	/*
	 * close() cancels what has not been delivered. Port 0 answers a ping,
	 * and that answer shows that all before it has arrived.
	 */
	server.sin_port = 0;
	send_to(fd, NULL, 0, &server);
	receive_from(fd, &from);
	printf("%d messages echoed\n", count);
}

int main(int argc, char **argv)
{
	if (argc == 3)
		serve(bound_socket(parse_address(argv[1], argv[2])));
	else if (argc == 4)
		ask(bound_socket(parse_address(argv[1], "0")),
		    parse_address(argv[2], argv[3]));
	else
		errx(2, "usage: rds_echo LOCAL [SERVER] PORT");
	return 0;
}
