/* Sorts characters into kinds by a table of functions, as a small lexer might. */
#include <stdio.h>

struct tally {
    unsigned long hash, words, sum;
};

static void letter(struct tally *tally, int byte) { tally->hash = tally->hash * 31 + byte; }
static void digit(struct tally *tally, int byte) { tally->sum += byte - '0'; }
static void space(struct tally *tally, int byte) { tally->words += byte == ' '; }

void (*actions[256])(struct tally *, int);
unsigned char text[1 << 16];

static void scan(struct tally *tally) {
    for (unsigned at = 0; at < sizeof text; at++)
        actions[text[at]](tally, text[at]);
}

int main(void) {
    struct tally tally = {0};
    for (int byte = 0; byte < 256; byte++)
        actions[byte] = byte >= 'a' ? letter : byte >= '0' ? digit : space;
    for (unsigned at = 0; at < sizeof text; at++)
        text[at] = at % 500 == 0 ? '7' : at % 40 == 0 ? ' ' : 'a' + at % 26;
    for (int round = 0; round < 2000; round++)
        scan(&tally);
    printf("%lu words, hash %lx, sum %lu\n", tally.words, tally.hash, tally.sum);
}
