/* The little language in which tests say what a program and its enclave do, such as
 * `100*a(w5 x) b`. An item is `N*item`, `(items)`, or a letter with a number and a body, both optional.
 *
 *   outside   a b c p u s i  the ecalls of app.edl, in order; the body runs inside
 *             CN makes an enclave with the Nth function, EN selects one, D destroys it
 *             T(..) starts a thread, J joins all, F(..) runs a child, WN calls ws_init and touches N pages
 *             k aborts, g raises a handled signal, r prints a line and waits for one
 *   inside    x y z  the ocalls; the body runs outside
 *             qN waits for event N, vN sets it, tN touches N pages
 *             eN has N asynchronous exits, fN evicts page N and loads it again
 *   both      wN keeps busy for N microseconds
 */
#pragma once
#include <stdint.h>

/* What the stand-in runtime does for an enclave. */
struct services {
    uint32_t (*ocall)(unsigned index, const void *arguments);
    uint32_t (*switchless_ocall)(unsigned index, const void *arguments);
    uint64_t (*now_ns)(void);
    void (*interrupt)(void);
    void (*swap_page)(uintptr_t address);
};

enum { ENCLAVE_SIZE = 32 << 20, HEAP_OFFSET = 1 << 20, PAGE = 4096 };

typedef void action_fn(char letter, unsigned long number, const char *body);

static inline const char *run_script(const char *text, action_fn *act);

/* Gives what follows the item. Without `act` it only finds that. */
static inline const char *run_item(const char *text, action_fn *act) {
    char letter = *text > '9' ? *text++ : 0;
    unsigned long number = 0;
    while (*text >= '0' && *text <= '9') number = number * 10 + (unsigned long)(*text++ - '0');
    if (*text == '*') {
        for (; act && number; number--) run_item(text + 1, act);
        return run_item(text + 1, 0);
    }
    if (letter && act) act(letter, number, *text == '(' ? text + 1 : "");
    return *text == '(' ? run_script(text + 1, letter ? 0 : act) + 1 : text;
}

static inline const char *run_script(const char *text, action_fn *act) {
    while (*text && *text != ')') text = *text == ' ' ? text + 1 : run_item(text, act);
    return text;
}
