// A transfer is woken by a signal that it ignores, and then something goes wrong with it.
#include "check.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { SIZE = 32 << 20 };
enum mishap { RESET, SHUT_DOWN, NUMBER_REUSED, NONE };

static char bytes[SIZE];
static int ends[2], stranger;
static pthread_t first, second;

static void *interfere(void *mishap) {
    static char drained[1 << 16];
    usleep(200000);
    pthread_kill(first, SIGWINCH);
    usleep(200000);
    if ((long)mishap == RESET) {
        CHECK(setsockopt(ends[1], SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) == 0);
        close(ends[1]);
    } else if ((long)mishap == SHUT_DOWN) {
        shutdown(ends[0], SHUT_RDWR);
    } else {
        if ((long)mishap == NUMBER_REUSED) dup2(stranger, ends[0]);
        while (read(ends[1], drained, sizeof drained) > 0) {}
    }
    return NULL;
}

static int connection(enum mishap mishap) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &size) == 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(ends[0], (struct sockaddr *)&address, size) == 0);
    ends[1] = accept(listener, NULL, NULL);
    CHECK(pthread_create(&second, NULL, interfere, (void *)(long)mishap) == 0);
    return ends[0];
}

static void hang_up(void) { CHECK(close(ends[0]) == 0 && pthread_join(second, NULL) == 0); }

int main(void) {
    struct iovec halves[] = {{bytes, SIZE / 2}, {bytes, SIZE / 2}};
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ppoll, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendto, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    first = pthread_self();
    stranger = memfd_create("stranger", 0);

    // The call tells what it has moved, and the next one tells of the error. Neither raises SIGPIPE.
    CHECK(write(connection(RESET), bytes, SIZE) > 0);
    CHECK(write(ends[0], bytes, 1) == -1 && errno == ECONNRESET);
    hang_up();
    connection(RESET);
    CHECK(write(ends[1], bytes, 100) == 100 && recv(ends[0], bytes, 1000, MSG_WAITALL) == 100);
    CHECK(recv(ends[0], bytes, 900, MSG_WAITALL) == -1 && errno == ECONNRESET);
    hang_up();
    CHECK(write(connection(SHUT_DOWN), bytes, SIZE) > 0);
    hang_up();

    CHECK(writev(connection(NUMBER_REUSED), halves, 2) > 0 && lseek(stranger, 0, SEEK_END) == 0);
    hang_up();

    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    CHECK(sendmsg(connection(NONE), &(struct msghdr){.msg_iov = halves, .msg_iovlen = 2}, 0) == SIZE);
    hang_up();
    return ok();
}
