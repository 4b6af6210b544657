// Transfers that are woken by a signal that they ignore, and later end early for reasons of their own.
// None of them waits for more. All run at once, so that each also stops at every system call.
#include "check.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

enum { SIZE = 1 << 20 };
enum act { URGENT, DESCRIPTOR, STOP_READING, CLOSE_UNREAD, LATE_MESSAGE, READ_SOME, PAST_MARK, ACCEPT_LATE, ACTS };

struct scene {
    enum act act;
    int near, far;
    pthread_t caller, peer;
};

static int listener_at(struct sockaddr_in *address) {
    socklen_t size = sizeof *address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    CHECK(bind(listener, (struct sockaddr *)address, size) == 0 && listen(listener, 0) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)address, &size) == 0);
    return listener;
}

static int connected_to(struct sockaddr_in *address) {
    int near = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(near, (struct sockaddr *)address, sizeof *address) == 0);
    return near;
}

static void send_descriptor(int far) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &far, sizeof far);
    struct iovec piece = {"later", 5};
    CHECK(sendmsg(far, &(struct msghdr){NULL, 0, &piece, 1, &control, sizeof control, 0}, 0) == 5);
}

static void *play_peer(void *argument) {
    struct scene *scene = argument;
    char bytes[1000];
    usleep(200000);
    pthread_kill(scene->caller, SIGWINCH);
    usleep(300000);
    switch (scene->act) {
    case URGENT: CHECK(send(scene->far, "more!", 5, MSG_OOB) == 5 && write(scene->far, "x", 1) == 1); break;
    case DESCRIPTOR: send_descriptor(scene->far); break;
    case STOP_READING: CHECK(shutdown(scene->far, SHUT_RD) == 0); break;
    case CLOSE_UNREAD: CHECK(close(scene->far) == 0); break;
    case LATE_MESSAGE: CHECK(usleep(500000) == 0 && write(scene->far, "later", 5) == 5); break;
    case PAST_MARK: CHECK(write(scene->far, memset(bytes, 0, 500), 500) == 500); break;
    case READ_SOME:
        for (int round = 0; round < 300; round++) CHECK(recv(scene->far, bytes, sizeof bytes, MSG_WAITALL) == sizeof bytes);
        break;
    default:
        CHECK(accept(scene->far, NULL, NULL) >= 0);
        CHECK(recv(accept(scene->far, NULL, NULL), bytes, sizeof bytes, MSG_WAITALL) == 100);
    }
    return NULL;
}

static void *play(void *argument) {
    struct scene scene = {.act = (enum act)(long)argument, .caller = pthread_self()};
    struct sockaddr_in address;
    char *bytes = calloc(1, SIZE);
    struct iovec piece = {bytes, 100};
    struct mmsghdr batch[4];
    int ends[2], listener = listener_at(&address), file = memfd_create("sent", 0);
    for (int i = 0; i < 4; i++) batch[i] = (struct mmsghdr){{.msg_iov = &piece, .msg_iovlen = 1}, 0};
    CHECK(socketpair(AF_UNIX, scene.act == LATE_MESSAGE ? SOCK_DGRAM : SOCK_STREAM, 0, ends) == 0);
    if (scene.act == URGENT) ends[0] = connected_to(&address), ends[1] = accept(listener, NULL, NULL);
    // The listener's queue is then full, so the next connection has to wait.
    if (scene.act == ACCEPT_LATE) connected_to(&address), ends[0] = socket(AF_INET, SOCK_STREAM, 0), ends[1] = listener;
    else CHECK(write(ends[1], "first", 5) == 5);
    scene.near = ends[0], scene.far = ends[1];
    CHECK(pthread_create(&scene.peer, NULL, play_peer, &scene) == 0);
    switch (scene.act) {
    case URGENT: CHECK(recv(scene.near, bytes, 100, MSG_WAITALL) == 9); break;
    case DESCRIPTOR: CHECK(recv(scene.near, bytes, 100, MSG_WAITALL) == 10); break;
    case STOP_READING: CHECK(write(scene.near, bytes, SIZE) > 0); break;
    case CLOSE_UNREAD:
        // A Unix socket's error does not outlast the call.
        CHECK(write(scene.near, bytes, 1) == 1 && recv(scene.near, bytes, 100, MSG_WAITALL) == 5);
        CHECK(read(scene.near, bytes, 1) == 0);
        break;
    case LATE_MESSAGE: CHECK(recvmmsg(scene.near, batch, 4, 0, &(struct timespec){0, 400000000}) == 2); break;
    case PAST_MARK:
        CHECK(setsockopt(scene.near, SOL_SOCKET, SO_RCVLOWAT, &(int){100}, sizeof(int)) == 0);
        CHECK(read(scene.near, bytes, 1000) == 505);
        break;
    case READ_SOME:
        // The end of the file fits in the socket, which poll would still call full.
        CHECK(setsockopt(scene.near, SOL_SOCKET, SO_SNDBUF, &(int){100000}, sizeof(int)) == 0);
        CHECK(pwrite(file, bytes, 400000, 0) == 400000 && sendfile(scene.near, file, NULL, SIZE) == 400000);
        break;
    default:
        CHECK(setsockopt(scene.near, IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, &(int){1}, sizeof(int)) == 0);
        if (sendto(scene.near, bytes, 100, MSG_FASTOPEN, (struct sockaddr *)&address, sizeof address) != 100) {
            // The machine has Fast Open switched off.
            CHECK(errno == EOPNOTSUPP && connect(scene.near, (struct sockaddr *)&address, sizeof address) == 0);
            CHECK(write(scene.near, bytes, 100) == 100);
        }
        CHECK(write(scene.near, bytes, 0) == 0 && close(scene.near) == 0);
    }
    CHECK(pthread_join(scene.peer, NULL) == 0);
    free(bytes);
    return NULL;
}

int main(void) {
    pthread_t threads[ACTS];
    alarm(60);
    for (long act = 0; act < ACTS; act++) CHECK(pthread_create(&threads[act], NULL, play, (void *)act) == 0);
    CHECK(usleep(100000) == 0 && kill(getpid(), SIGWINCH) == 0);
    for (long act = 0; act < ACTS; act++) CHECK(pthread_join(threads[act], NULL) == 0);
    return ok();
}
