// SPDX-License-Identifier: GPL-2.0
/*
 * A TCP client and an echo server that make their calls in each way that sdp-run must follow.
 *
 *   tcp_echo client WAY LOCAL REMOTE PORT   prints "rdma", "plain" without the ULP, or why it stays
 *   tcp_echo server WAY LOCAL PORT          prints "ready", and serves until it is killed
 *   tcp_echo confined COMMAND...            runs it where seccomp() fails, as in some containers
 *
 * WAY is libc; raw, for all but socket(); bare, for that too; uring; or forked, in a child.
 * A client also has sendto, sendmsg and sendmmsg, with MSG_FASTOPEN; and retry, after a refusal at
 * port 1. A server also has inherited, with its listener as standard input; and passed, over that.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <arpa/inet.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SOL_SDP 1027
#define SDP_STATUS 2
#define ENOUGH_BYTES (64 << 10)
#define BLOCK_BYTES 8192
#define OK(call) checked(call, #call)

#ifdef LIKE_GO
__attribute__((used, section(".go.buildinfo"))) char go_marker = 1;
#endif

struct sdp_status {
	uint64_t sent, received;
	uint32_t moves, returns;
	uint8_t sending, receiving;
	char why[30];
};

static const char *way;

static int is(const char *name)
{
	return !strcmp(way, name);
}

static long checked(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static void *map(int ring, off_t offset)
{
	return (void *)OK((long)mmap(NULL, 4096, PROT_READ | PROT_WRITE,
				     MAP_SHARED, ring, offset));
}

/* The ring has one entry, and is made after the first socket. */
static long by_uring(struct io_uring_sqe sqe)
{
	static struct io_uring_params params = {
		.flags = IORING_SETUP_NO_SQARRAY
	};
	static struct io_uring_sqe *entry;
	static char *rings;
	static int ring;
	struct io_uring_cqe *cqes;
	unsigned int *head;

	if (!rings) {
		ring = OK(syscall(SYS_io_uring_setup, 1, &params));
		rings = map(ring, IORING_OFF_SQ_RING);
		entry = map(ring, IORING_OFF_SQES);
	}
	*entry = sqe;
	++*(unsigned int *)(rings + params.sq_off.tail);
	OK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0,
		   0));
	head = (unsigned int *)(rings + params.cq_off.head);
	cqes = (struct io_uring_cqe *)(rings + params.cq_off.cqes);
	cqes += (*head)++ % params.cq_entries;
	errno = -cqes->res;
	return cqes->res;
}

#define URING(op, ...) \
	by_uring((struct io_uring_sqe){ .opcode = IORING_OP_##op, __VA_ARGS__ })

static struct sockaddr_in address(const char *host, int port)
{
	struct sockaddr_in found = { .sin_family = AF_INET,
				     .sin_port = htons(port) };

	if (inet_pton(AF_INET, host, &found.sin_addr) != 1)
		errx(2, "%s is no IPv4 address", host);
	return found;
}

static int bound_socket(struct sockaddr_in local)
{
	int fd = OK(is("bare") ? syscall(SYS_socket, AF_INET, SOCK_STREAM, 0) :
				 socket(AF_INET, SOCK_STREAM, 0));

	OK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	OK(bind(fd, (void *)&local, sizeof(local)));
	return fd;
}

/* Returns how many bytes it has sent on the way. */
static int connect_to(int fd, struct sockaddr_in to)
{
	struct iovec byte = { "", 1 };
	struct mmsghdr message = { .msg_hdr = { .msg_name = &to,
						.msg_namelen = sizeof(to),
						.msg_iov = &byte,
						.msg_iovlen = 1 } };
	struct sockaddr_in closed = to;

	if (is("raw") || is("bare"))
		return OK(syscall(SYS_connect, fd, &to, sizeof(to)));
	if (is("uring"))
		return OK(URING(CONNECT, .fd = fd, .addr = (uintptr_t)&to,
				.off = sizeof(to)));
	if (is("sendto"))
		return OK(sendto(fd, "", 1, MSG_FASTOPEN, (void *)&to,
				 sizeof(to)));
	if (is("sendmsg"))
		return OK(sendmsg(fd, &message.msg_hdr, MSG_FASTOPEN));
	if (is("sendmmsg"))
		return OK(sendmmsg(fd, &message, 1, MSG_FASTOPEN));
	closed.sin_port = htons(1);
	if (is("retry") && !connect(fd, (void *)&closed, sizeof(closed)))
		errx(1, "port 1 is open");
	return OK(connect(fd, (void *)&to, sizeof(to)));
}

static long get(int fd, char *data, size_t size, int flags)
{
	if (is("uring"))
		return OK(URING(RECV, .fd = fd, .addr = (uintptr_t)data,
				.len = size, .msg_flags = flags));
	return OK(recv(fd, data, size, flags));
}

static void put(int fd, char *data, long size)
{
	long sent = is("uring") ? URING(SEND, .fd = fd, .addr = (uintptr_t)data,
					.len = size, .msg_flags = MSG_WAITALL) :
				  send(fd, data, size, 0);

	if (sent != size)
		err(1, "send");
}

static void round_trip(int fd)
{
	static char sent[BLOCK_BYTES], echo[BLOCK_BYTES];

	for (size_t at = 0; at < sizeof(sent); at += 61)
		sent[at] = random();
	put(fd, sent, sizeof(sent));
	if (get(fd, echo, sizeof(echo), MSG_WAITALL) != sizeof(echo) ||
	    memcmp(sent, echo, sizeof(echo)))
		errx(1, "the echo differs");
}

/* Leaves its connection for exit() to close. */
static int client(int fd, struct sockaddr_in to)
{
	static struct sdp_status status;
	socklen_t size = sizeof(status);
	char byte;

	if (connect_to(fd, to))
		get(fd, &byte, 1, 0);
	for (;;) {
		round_trip(fd);
		if (getsockopt(fd, SOL_SDP, SDP_STATUS, &status, &size))
			return puts("plain") < 0;
		if (status.sent >= ENOUGH_BYTES &&
		    status.received >= ENOUGH_BYTES)
			return puts("rdma") < 0;
		/* An offer that comes before accept() is made again. */
		if (!strstr("none short offering busy", status.why))
			return puts(status.why) < 0;
	}
}

static int passed_listener(void)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &byte,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	int fd;

	OK(recvmsg(STDIN_FILENO, &message, 0));
	if (!message.msg_controllen)
		errx(1, "no listener came");
	memcpy(&fd, CMSG_DATA((struct cmsghdr *)control), sizeof(fd));
	return fd;
}

static int listener(struct sockaddr_in local)
{
	int fd;

	if (is("inherited"))
		return STDIN_FILENO;
	if (is("passed"))
		return passed_listener();
	fd = bound_socket(local);
	if (is("raw") || is("bare"))
		OK(syscall(SYS_listen, fd, 8));
	else
		OK(is("uring") ? URING(LISTEN, .fd = fd, .len = 8) :
				 listen(fd, 8));
	return fd;
}

static int take(int fd)
{
	if (is("raw") || is("bare"))
		return OK(syscall(SYS_accept4, fd, NULL, NULL, 0));
	return OK(is("uring") ? URING(ACCEPT, .fd = fd) :
				accept(fd, NULL, NULL));
}

static _Noreturn void serve(int fd)
{
	static char data[BLOCK_BYTES];

	OK(dprintf(STDOUT_FILENO, "ready\n"));
	for (;;) {
		int stream = take(fd);
		long size;

		while ((size = get(stream, data, sizeof(data), 0)))
			put(stream, data, size);
		close(stream);
	}
}

static int confined(char **command)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
			 offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_seccomp, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof(filter) / sizeof(*filter),
				      filter };

	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
	return OK(execvp(*command, command));
}

int main(int argc, char **argv)
{
	int status;

	if (argc > 2 && !strcmp(argv[1], "confined"))
		return confined(argv + 2);
	way = argc > 2 ? argv[2] : "";
	if (is("forked") && OK(fork())) {
		OK(wait(&status));
		return status != 0;
	}
	if (argc == 6 && !strcmp(argv[1], "client"))
		return client(bound_socket(address(argv[3], 0)),
			      address(argv[4], atoi(argv[5])));
	if (argc == 5 && !strcmp(argv[1], "server"))
		serve(listener(address(argv[3], atoi(argv[4]))));
	errx(2, "see the head of tcp_echo.c for the usage");
}
