/* Has a branch that no predictor can learn unless it is given an argument, and loops whose rounds are known. */
#define KEPT __attribute__((noipa))

static volatile int sink;
static unsigned char bytes[1 << 16];

KEPT void count_large(void) {
    for (unsigned at = 0; at < sizeof bytes; at++) {
        if (bytes[at] >= 128) /* the guess */
            sink++;
    }
}

KEPT void nested(int rows, int columns) {
    for (int row = 0; row < rows; row++)                            /* the rows */
        for (int column = 0; column < columns + row % 2; column++) /* the columns */
            sink++;
}

KEPT void cases(int rounds) {
    for (int round = 0; round < rounds; round++) { /* round a switch */
        switch (round % 7) {
        case 0: sink += 3; break;
        case 1: sink ^= 5; break;
        case 2: sink *= 7; break;
        case 3: sink /= 3; break;
        case 4: sink <<= 1; break;
        case 5: nested(10, 20); break;
        default: sink = 0;
        }
    }
}

KEPT int ten(void) { return 10; }

/* Each loop makes ten rounds, whatever blocks its test is made of. */
KEPT void tests(int rounds) {
    static volatile int always = 1;
    for (int round = 0; round < ten(); round++) sink++;            /* a call in the test */
    for (int round = 0; always && round < rounds; round++) sink++; /* two tests at the top */
    int left = rounds;
    do sink++; while (--left && always);           /* two tests at the end */
    for (;;) { sink++; if (++left == rounds) break; } /* a break at the end */
}

KEPT void repeat(int rounds) {
    for (int round = 0; round < rounds; round++) sink++; /* as the caller says */
}

KEPT void few(void) { repeat(3); sink++; }

int main(int count, char **words) {
    (void)words;
    unsigned long chance = 1;
    for (unsigned at = 0; at < sizeof bytes; at++) {
        chance = chance * 6364136223846793005 + 1442695040888963407;
        bytes[at] = (unsigned char)(count > 1 ? at >> 8 : chance >> 56);
    }
    for (int round = 0; round < 100; round++) count_large();
    for (int round = 0; round < 3; round++) cases(700);
    tests(10), few(), repeat(30);
}
