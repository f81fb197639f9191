// SPDX-License-Identifier: GPL-2.0
/*
 * Preloaded into a program whose transfer could be over before its connection has moved. A blocking accept() or
 * connect() returns only once the offer has been answered. Sockets without the ULP do not wait.
 */
#include <dlfcn.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SOL_SDP 1027
#define SDP_STATUS 2
#define NEXT(function) ((typeof(function) *)dlsym(RTLD_NEXT, #function))

static void await_move(int fd)
{
	struct {
		char counts[26], why[30];
	} status;
	socklen_t size = sizeof(status);

	while (!getsockopt(fd, SOL_SDP, SDP_STATUS, &status, &size)) {
		/* Also after the move, for the peer to say that it is ready. */
		usleep(50000);
		if (!strstr("short no_offer offering busy", status.why))
			return;
	}
}

int accept(int fd, struct sockaddr *address, socklen_t *len)
{
	int stream = NEXT(accept)(fd, address, len);

	if (stream >= 0)
		await_move(stream);
	return stream;
}

int connect(int fd, const struct sockaddr *address, socklen_t len)
{
	int status = NEXT(connect)(fd, address, len);

	if (!status && address->sa_family != AF_UNSPEC)
		await_move(fd);
	return status;
}
