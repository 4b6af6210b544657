/* Built twice, with -DTIMES=1 and -DTIMES=2, from two folders. Each has a `step` of its own. */
#define JOIN(left, right) left##right
#define ENTRY(times) JOIN(entry, times)

void entry1(void), entry2(void);
static volatile int total;

__attribute__((noinline)) static void step(void) { total += TIMES; }

void ENTRY(TIMES)(void) {
    for (int round = 0; round < 100 * TIMES; round++) step();
}

#if TIMES == 1
int main(void) {
    entry1();
    entry2();
}
#endif
