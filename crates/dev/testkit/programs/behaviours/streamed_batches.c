// Bytes keep coming while recvmmsg waits for whole messages. A stop then cuts one in the middle of a batch.
#include "check.h"

#include <sys/socket.h>

enum { CYCLE = 251, BATCH = 8, LENGTH = 23000, HEAD = 777, PIECE = 1000 };

static unsigned char pattern[CYCLE + LENGTH], bytes[BATCH][LENGTH];

int main(void) {
    struct mmsghdr batch[BATCH];
    struct iovec pieces[BATCH][2];
    int ends[2];
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = (unsigned char)(i % CYCLE);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    if (fork() == 0) {
        close(ends[0]);
        for (long sent = 0; send(ends[1], pattern + sent % CYCLE, PIECE, MSG_NOSIGNAL) == PIECE;) sent += PIECE;
        _exit(0);
    }
    for (int i = 0; i < BATCH; i++) {
        pieces[i][0] = (struct iovec){bytes[i], HEAD};
        pieces[i][1] = (struct iovec){bytes[i] + HEAD, LENGTH - HEAD};
        batch[i] = (struct mmsghdr){{.msg_iov = pieces[i], .msg_iovlen = 2}, 0};
    }
    for (long received = 0; received < 2000L * BATCH * LENGTH;) {
        CHECK(recvmmsg(ends[0], batch, BATCH, MSG_WAITALL, NULL) == BATCH);
        for (int i = 0; i < BATCH; i++, received += LENGTH)
            CHECK(batch[i].msg_len == LENGTH && memcmp(bytes[i], pattern + received % CYCLE, LENGTH) == 0);
    }
    return ok();
}
