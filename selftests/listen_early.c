// SPDX-License-Identifier: GPL-2.0
/*
 * Preloaded into qperf's server, which names a TCP port to its client before it listens there. A quick client would be
 * refused.
 */
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, const struct sockaddr *address, socklen_t len)
{
	int status = syscall(SYS_bind, fd, address, len);

	/* Sockets that cannot listen just refuse. */
	if (!status)
		listen(fd, 1);
	return status;
}
