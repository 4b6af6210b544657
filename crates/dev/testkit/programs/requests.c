// requests CASE: calls `handle`, whose slow calls have a known cause.
#include "behaviours/check.h"

#include <regex.h>
#include <setjmp.h>

#define APART __attribute__((noipa))

static volatile long sink;
static jmp_buf escape;
static int signals;

APART static void step(long value) { sink += value; }

APART static void scan(long count) {
    for (long i = 0; i < count; i++) step(i);
    sink++;
}

APART static void reply(void) { sink++; }

APART static void rest(long milliseconds) {
    usleep((useconds_t)milliseconds * 1000);
    sink++;
}

// It has much code that runs only once.
APART static void match(void) {
    regex_t pattern;
    char text[99];
    snprintf(text, sizeof text, "%ld %f", sink, (double)sink / 3);
    CHECK(regcomp(&pattern, "^[0-9]+ [0-9.]+$", REG_EXTENDED) == 0 && regexec(&pattern, text, 0, NULL, 0) == 0);
    regfree(&pattern);
}

APART static void handle_request(long steps, long milliseconds, int matches) {
    if (steps < 0) longjmp(escape, 1);
    if (steps) scan(steps);
    for (int i = 0; i < signals; i++) raise(SIGUSR1);
    if (milliseconds) rest(milliseconds);
    if (matches) match();
    reply();
    sink++;
}

APART static void from_deeper(void) {
    handle_request(0, 100, 0);
    sink++;
}

static void on_signal(int signal) { sink += signal; }

int main(int count, char **words) {
    CHECK(count == 2);
    if (strcmp(words[1], "long") == 0) handle_request(3000000, 0, 0);
    if (strcmp(words[1], "cold") == 0) handle_request(0, 0, 1);
    if (strcmp(words[1], "signals") == 0) signals = 500, signal(SIGUSR1, on_signal), handle_request(0, 0, 0);
    if (strcmp(words[1], "jump") == 0) {
        if (!setjmp(escape)) handle_request(-1, 0, 0);
        from_deeper();
    }
    // The longest rests follow 3, 7 and 1 steps.
    for (long call = 1; call <= 8 && strcmp(words[1], "many") == 0; call++) {
        handle_request(call, call == 3 ? 1200 : call == 7 ? 800 : call == 1 ? 400 : 2, 0);
        scan(500000);
    }
    return ok();
}
