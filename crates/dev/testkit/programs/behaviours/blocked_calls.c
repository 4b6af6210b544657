// blocked_calls [MILLISECONDS]: each thread blocks for that long in one call that can move less than
// it is asked to, or that has a timeout. With no argument, signals that it ignores never stop coming,
// so a timeout that started afresh at each would never run out. With one, it prints "ready" half-way.
#include "check.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <termios.h>

enum { SIZE = 1 << 20, STEPS = 16, MILLION = 1000000 };

static long milliseconds = 300;
static int is_pestered = 1, finished;
static char pattern[SIZE];

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / MILLION;
}

static struct timespec span(void) { return (struct timespec){milliseconds / 1000, milliseconds % 1000 * MILLION}; }

#define TIMES_OUT(outcome)                                                                         \
    do {                                                                                           \
        long start_ms = now_ms();                                                                  \
        CHECK(outcome);                                                                            \
        CHECK(now_ms() - start_ms >= milliseconds - 20);                                           \
        CHECK(is_pestered || now_ms() - start_ms < milliseconds * 7 / 5);                          \
    } while (0)

// The far end of a transfer, which moves `size` bytes of the pattern in steps.
struct peer {
    int descriptor, writes;
    long size;
    pthread_t thread;
};

static void *serve(void *argument) {
    const struct peer *peer = argument;
    char *bytes = malloc(SIZE);
    for (long done = 0, step = 1; step <= STEPS; step++) {
        usleep((useconds_t)(milliseconds * 1000 / STEPS));
        for (long moved, end = peer->size * step / STEPS; done < end; done += moved) {
            size_t left = (size_t)(end - done);
            moved = peer->writes ? write(peer->descriptor, pattern + done, left) : read(peer->descriptor, bytes + done, left);
            CHECK(moved > 0);
        }
    }
    CHECK(bytes && (peer->writes || memcmp(bytes, pattern, (size_t)peer->size) == 0));
    free(bytes);
    return NULL;
}

static void start(struct peer *peer) { CHECK(pthread_create(&peer->thread, NULL, serve, peer) == 0); }

static int with_socket(struct peer *peer, int writes, long size) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    *peer = (struct peer){.descriptor = ends[1], .writes = writes, .size = size};
    start(peer);
    return ends[0];
}

// Its buffers are small, so that a sender has to wait.
static int with_tcp(struct peer *peer, int writes, long size) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), near = socket(AF_INET, SOCK_STREAM, 0), room = 1 << 16;
    CHECK(setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &room, sizeof room) == 0);
    CHECK(setsockopt(near, SOL_SOCKET, SO_SNDBUF, &room, sizeof room) == 0);
    CHECK(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &length) == 0);
    CHECK(connect(near, (struct sockaddr *)&address, length) == 0);
    *peer = (struct peer){.descriptor = accept(listener, NULL, NULL), .writes = writes, .size = size};
    start(peer);
    return near;
}

static int with_pipe(struct peer *peer) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    *peer = (struct peer){.descriptor = ends[0], .size = SIZE};
    start(peer);
    return ends[1];
}

static int limited(int descriptor, int option) {
    struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
    CHECK(setsockopt(descriptor, SOL_SOCKET, option, &limit, sizeof limit) == 0);
    return descriptor;
}

static int quiet_socket(int option) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    return limited(ends[0], option);
}

static int raw_terminal(int *master, int least, long tenths) {
    struct termios settings;
    *master = posix_openpt(O_RDWR | O_NOCTTY);
    char name[64];
    CHECK(*master >= 0 && unlockpt(*master) == 0 && ptsname_r(*master, name, sizeof name) == 0);
    int terminal = open(name, O_RDWR | O_NOCTTY);
    CHECK(tcgetattr(terminal, &settings) == 0);
    cfmakeraw(&settings);
    settings.c_cc[VMIN] = (cc_t)least;
    settings.c_cc[VTIME] = (cc_t)tenths;
    CHECK(tcsetattr(terminal, TCSANOW, &settings) == 0);
    return terminal;
}

static void split(struct iovec pieces[3], char *bytes) {
    pieces[0] = (struct iovec){bytes, 1000};
    pieces[1] = (struct iovec){bytes + 1000, SIZE / 2};
    pieces[2] = (struct iovec){bytes + 1000 + SIZE / 2, SIZE / 2 - 1000};
}

enum { SENDERS = 7, TRANSFERS = 17, CASES = TRANSFERS + 12 };

static void transfer(long number, char *bytes) {
    struct peer peer = {0};
    struct iovec pieces[3];
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 3};
    struct mmsghdr batch[] = {{{.msg_iov = pieces, .msg_iovlen = 2}, 0}, {{.msg_iov = pieces + 2, .msg_iovlen = 1}, 0}};
    char control[64];
    int descriptor, least = 40, ends[2];
    split(pieces, number < SENDERS ? pattern : bytes);
    switch (number) {
    case 0: CHECK(write(with_pipe(&peer), pattern, SIZE) == SIZE); break;
    case 1: CHECK(writev(with_pipe(&peer), pieces, 3) == SIZE); break;
    case 2: CHECK(send(with_socket(&peer, 0, SIZE), pattern, SIZE, 0) == SIZE); break;
    case 3: CHECK(sendmsg(with_socket(&peer, 0, SIZE), &message, 0) == SIZE); break;
    case 4:
        descriptor = memfd_create("pattern", 0);
        CHECK(pwrite(descriptor, pattern, SIZE, 0) == SIZE);
        CHECK(sendfile(with_socket(&peer, 0, SIZE), descriptor, NULL, SIZE) == SIZE);
        break;
    case 5:
        CHECK(sendmmsg(with_socket(&peer, 0, SIZE), batch, 2, 0) == 2);
        CHECK(batch[0].msg_len == 1000 + SIZE / 2 && batch[1].msg_len == SIZE / 2 - 1000);
        break;
    case 6:
        CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, SIZE) == SIZE);
        CHECK(vmsplice(ends[1], &(struct iovec){pattern, SIZE / 2 + SIZE / 4}, 1, 0) == SIZE / 2 + SIZE / 4);
        CHECK(splice(ends[0], NULL, with_socket(&peer, 0, SIZE / 2 + SIZE / 4), NULL, SIZE, 0) == peer.size);
        break;
    case 7:
        descriptor = with_socket(&peer, 1, least);
        CHECK(setsockopt(descriptor, SOL_SOCKET, SO_RCVLOWAT, &least, sizeof least) == 0);
        CHECK(read(descriptor, bytes, SIZE) == least);
        break;
    case 8:
        descriptor = raw_terminal(&peer.descriptor, least, 0);
        peer.writes = 1;
        peer.size = least;
        start(&peer);
        CHECK(read(descriptor, bytes, 60) == least);
        break;
    case 9: CHECK(recv(with_socket(&peer, 1, SIZE), bytes, SIZE, MSG_WAITALL) == SIZE); break;
    case 10: CHECK(recvmsg(with_socket(&peer, 1, SIZE), &message, MSG_WAITALL) == SIZE); break;
    case 11:
        CHECK(recvmmsg(with_socket(&peer, 1, SIZE), batch, 2, MSG_WAITALL, NULL) == 2);
        CHECK(batch[0].msg_len == 1000 + SIZE / 2 && batch[1].msg_len == SIZE / 2 - 1000);
        break;
    case 12:
    case 13:
        message.msg_control = control, message.msg_controllen = sizeof control;
        CHECK(recvmsg((number == 12 ? with_socket : with_tcp)(&peer, 1, SIZE), &message, MSG_WAITALL) == SIZE);
        break;
    case 14: CHECK(recv(with_tcp(&peer, 1, 1600), bytes, 1600, MSG_WAITALL | MSG_PEEK) == 1600); break;
    case 15:
        // It fails with EINTR if a signal is pending, though it has nothing to wait for.
        descriptor = raw_terminal(ends, 1, 0);
        for (long end_ms = now_ms() + 300; now_ms() < end_ms;) CHECK(tcdrain(descriptor) == 0);
        return;
    default:
        descriptor = open("/dev/urandom", O_RDONLY);
        for (int round = 0; round < 20; round++)
            CHECK(getrandom(bytes, SIZE, 0) == SIZE && read(descriptor, bytes, SIZE) == SIZE);
        return;
    }
    CHECK(pthread_join(peer.thread, NULL) == 0);
    CHECK(!peer.writes || memcmp(bytes, pattern, (size_t)peer.size) == 0);
}

// One operation completes at once, and a timer later. Where io_uring is forbidden, there is nothing to wait for.
static void wait_for_two_completions(struct timespec *timeout) {
    struct io_uring_params ring = {0};
    int descriptor = (int)syscall(SYS_io_uring_setup, 2, &ring);
    if (descriptor < 0) return;
    char *queue = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entries = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, IORING_OFF_SQES);
    entries[0] = (struct io_uring_sqe){.opcode = IORING_OP_NOP};
    entries[1] = (struct io_uring_sqe){.opcode = IORING_OP_TIMEOUT, .addr = (uintptr_t)timeout, .len = 1};
    memcpy(queue + ring.sq_off.array, (unsigned[]){0, 1}, 2 * sizeof(unsigned));
    memcpy(queue + ring.sq_off.tail, &(unsigned){2}, sizeof(unsigned));
    TIMES_OUT(syscall(SYS_io_uring_enter, descriptor, 2, 2, IORING_ENTER_GETEVENTS, NULL, 0) == 2);
}

static void wait_in_vain(long number, char *bytes) {
    struct timespec timeout = span();
    struct epoll_event event;
    struct io_event done;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    aio_context_t context = 0;
    sigset_t signals;
    int descriptor, master;
    sigemptyset(&signals);
    switch (number - TRANSFERS) {
    case 0: TIMES_OUT(epoll_wait(epoll_create1(0), &event, 1, (int)milliseconds) == 0); break;
    case 1: TIMES_OUT(epoll_pwait(epoll_create1(0), &event, 1, (int)milliseconds, &signals) == 0); break;
    case 2:
        sigaddset(&signals, SIGUSR2);
        TIMES_OUT(syscall(SYS_rt_sigtimedwait, &signals, NULL, &timeout, 8) == -1 && errno == EAGAIN);
        break;
    case 3:
        descriptor = semget(IPC_PRIVATE, 1, 0600);
        TIMES_OUT(semtimedop(descriptor, &(struct sembuf){0, -1, 0}, 1, &timeout) == -1 && errno == EAGAIN);
        semctl(descriptor, 0, IPC_RMID);
        break;
    case 4: TIMES_OUT(read(quiet_socket(SO_RCVTIMEO), bytes, 1) == -1 && errno == EAGAIN); break;
    case 5: TIMES_OUT(write(quiet_socket(SO_SNDTIMEO), pattern, SIZE) > 0); break;
    case 6:
        descriptor = limited(socket(AF_INET, SOCK_STREAM, 0), SO_RCVTIMEO);
        CHECK(bind(descriptor, (struct sockaddr *)&address, sizeof address) == 0 && listen(descriptor, 1) == 0);
        TIMES_OUT(accept(descriptor, NULL, NULL) == -1 && errno == EAGAIN);
        break;
    case 7: TIMES_OUT(read(raw_terminal(&master, 0, milliseconds / 100), bytes, 1) == 0); break;
    case 8:
        if (syscall(SYS_io_setup, 1, &context) == 0)
            TIMES_OUT(syscall(SYS_io_getevents, context, 1, 1, &done, &timeout) == 0);
        break;
    case 9: TIMES_OUT(poll(NULL, 0, (int)milliseconds) == 0); break;
    case 10: wait_for_two_completions(&timeout); break;
    default: TIMES_OUT(nanosleep(&timeout, NULL) == 0);
    }
}

static void *block(void *argument) {
    char *bytes = malloc(SIZE);
    CHECK(bytes);
    ((long)argument < TRANSFERS ? transfer : wait_in_vain)((long)argument, bytes);
    free(bytes);
    __atomic_add_fetch(&finished, 1, __ATOMIC_RELEASE);
    for (;;) pause();
    return NULL;
}

int main(int count, char **words) {
    pthread_t threads[CASES];
    if (count > 1) milliseconds = atol(words[1]), is_pestered = 0;
    for (long i = 0; i < SIZE; i++) pattern[i] = (char)(i * i % 251);
    for (long i = 0; i < CASES; i++) CHECK(pthread_create(&threads[i], NULL, block, (void *)i) == 0);
    if (!is_pestered) CHECK(usleep((useconds_t)milliseconds * 500) == 0 && write(1, "ready\n", 6) == 6);
    for (; __atomic_load_n(&finished, __ATOMIC_ACQUIRE) < CASES; usleep(40000))
        for (int i = 0; i < CASES && is_pestered; i++) pthread_kill(threads[i], SIGWINCH);
    return ok();
}
