// Functions of a few instructions each, so that any skid crosses calls and returns.
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static volatile int sink;
static const char *volatile text = "some text";

APART void leaf(int n) { sink += n; }
APART void other_leaf(int n) { sink ^= n; }

APART void framed(int n) {
    volatile int local[6];
    local[n % 6] = n;
    leaf(local[n % 6]);
    sink++;
}

APART void tail_calls(int n) {
    sink--;
    framed(n + 1);
}

APART void recurses(int n) {
    if (n > 0) recurses(n - 1);
    sink += n;
}

APART void calls_at_times(int n) {
    if (n & 1) other_leaf(n);
    sink++;
}

APART void by_pointer(int n) {
    other_leaf(n);
    sink++;
}

static void (*volatile pointer)(int) = by_pointer;

APART void work(int rounds) {
    for (int round = 0; round < rounds; round++) {
        leaf(round);
        framed(round);
        other_leaf(round);
        calls_at_times(round);
        tail_calls(round);
        recurses(3);
        pointer(round);
        sink += (int)strlen(text) + getppid();
    }
}

int main(int count, char **words) {
    // The loader binds these now, and not in the middle of the work.
    sink = (int)strlen(words[0]) + getppid();
    work(count + 1);
    return 0;
}
