// A call tree whose counts are known. `trunk` calls `left` 3 times and `right` twice, `left` calls
// `leaf` 10 times and `right` calls it 5 times. With an argument it then sleeps in `doze`.
#include <unistd.h>

#define APART __attribute__((noipa))

static volatile long sink;

static inline __attribute__((always_inline)) void tally(long value) {
    sink += value; // the sum
}

APART static void leaf(void) {
    for (long i = 0; i < 1000000; i++) {
        tally(i * i); // the work
    }
}

APART static void left(void) {
    for (int i = 0; i < 10; i++) leaf();
    sink++;
}

APART static void right(void) {
    for (int i = 0; i < 5; i++) leaf();
    sink++;
}

APART static void trunk(void) {
    for (int i = 0; i < 5; i++) (i < 3 ? left : right)();
    sink++;
}

APART static void doze(void) {
    usleep(600000);
    sink++;
}

int main(int count, char **words) {
    trunk();
    if (count > 1 && words[1]) doze();
    return 0;
}
