// Transfers that carry more than bytes are woken by signals that they ignore. The process has one thread.
#include "check.h"

#include <linux/errqueue.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

enum { SIZE = 1 << 20 };

static char bytes[SIZE];
static pid_t parent;
static union {
    struct cmsghdr header;
    char room[128];
} control;

static void pester(void) {
    for (int round = 0; round < 5; round++) usleep(20000), kill(parent, SIGWINCH);
}

static struct msghdr message_of(struct iovec *piece, size_t room) {
    return (struct msghdr){.msg_iov = piece, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = room};
}

// A call with MSG_ZEROCOPY is whole, and the error queue tells of it once.
static void send_without_copy(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), near = socket(AF_INET, SOCK_STREAM, 0), room = 1 << 16;
    CHECK(setsockopt(near, SOL_SOCKET, SO_ZEROCOPY, &(int){1}, sizeof(int)) == 0);
    CHECK(setsockopt(near, SOL_SOCKET, SO_SNDBUF, &room, sizeof room) == 0);
    CHECK(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &size) == 0);
    CHECK(connect(near, (struct sockaddr *)&address, size) == 0);
    pid_t child = fork();
    if (child == 0) pester(), _exit(recv(accept(listener, NULL, NULL), bytes, SIZE, MSG_WAITALL) != SIZE);
    CHECK(send(near, bytes, SIZE, MSG_ZEROCOPY) == SIZE && status_of(child) == 0);
    struct msghdr message = message_of(&(struct iovec){bytes, 1}, sizeof control);
    CHECK(poll(&(struct pollfd){near, 0, 0}, 1, -1) == 1 && recvmsg(near, &message, MSG_ERRQUEUE) == 0);
    struct sock_extended_err sent;
    memcpy(&sent, CMSG_DATA(&control.header), sizeof sent);
    CHECK(sent.ee_origin == SO_EE_ORIGIN_ZEROCOPY && sent.ee_info == 0 && sent.ee_data == 0);
    CHECK(recvmsg(near, &message, MSG_ERRQUEUE) == -1 && errno == EAGAIN);
}

// A descriptor that comes with later bytes is not lost, and the call that it comes in ends with those.
static void pass_descriptor(size_t before) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(write(ends[1], bytes, before) == (ssize_t)before);
        pester();
        control.header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &ends[1], sizeof(int));
        struct msghdr message = message_of(&(struct iovec){bytes, 10}, CMSG_SPACE(sizeof(int)));
        _exit(sendmsg(ends[1], &message, 0) != 10 || write(ends[1], bytes, 100) != 100);
    }
    struct iovec piece = {bytes, 100};
    struct msghdr message;
    size_t received = 0;
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){60, 0}, sizeof(struct timeval)) == 0);
    do {
        message = message_of(&piece, sizeof control);
        received += (size_t)recvmsg(ends[0], &message, MSG_WAITALL);
    } while (received == before);
    CHECK(received == before + 10 && CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS);
    CHECK(status_of(child) == 0);
}

int main(void) {
    parent = getpid();
    send_without_copy();
    pass_descriptor(0);
    pass_descriptor(20);
    return ok();
}
