/* The process's stream of notes. Each is its kind, a count, the time, that many numbers and three
 * texts. Writing one is safe in a signal handler. */
#include "hook.h"

#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LONGEST_TEXT = 4096, LONGEST_NUMBER = 10 };

static struct chunk *chunk;
static uint32_t used;
static bool is_locked;
static long owner;
/* Warnings from before there was a log. */
static struct early {
    enum warning kind;
    char text[256];
} early[8];
static size_t early_count;

static void append(enum note kind, const uint64_t *numbers, size_t count, const char *const texts[static 3]) {
    size_t lengths[3], size = 2 + (1 + count) * LONGEST_NUMBER;
    for (size_t index = 0; index < 3; index++) size += (lengths[index] = strnlen(texts[index], LONGEST_TEXT)) + 1;
    if (!chunk || used + size > sizeof chunk->bytes) {
        give_chunk(chunk);
        chunk = take_chunk(0);
        used = 0;
    }
    if (!chunk) {
        ADD(header->dropped, 1);
        return;
    }
    uint8_t *out = chunk->bytes + used;
    *out++ = (uint8_t)kind;
    *out++ = (uint8_t)count;
    out = put_number(out, now_ns());
    for (size_t index = 0; index < count; index++) out = put_number(out, numbers[index]);
    for (size_t index = 0; index < 3; index++) {
        out = mempcpy(out, texts[index], lengths[index]);
        *out++ = 0;
    }
    used = (uint32_t)(out - chunk->bytes);
    STORE(chunk->used, used);
}

void note(enum note kind, const uint64_t *numbers, size_t count, const char *a, const char *b, const char *c) {
    /* A child of vfork or clone has our memory, and not our stream. */
    if (!LOAD(owner) || raw_call(SYS_getpid, 0, 0, 0, 0, 0, 0) != owner) return;
    uint64_t all = ~0ul, before;
    raw_call(SYS_rt_sigprocmask, SIG_BLOCK, (long)&all, (long)&before, sizeof all, 0, 0);
    /* It sleeps, as the holder may have a lower priority. */
    while (__atomic_exchange_n(&is_locked, true, __ATOMIC_ACQUIRE))
        raw_call(SYS_nanosleep, (long)&(struct timespec){.tv_nsec = 1000}, 0, 0, 0, 0, 0);
    append(kind, numbers, count, (const char *[]){a, b, c});
    STORE(is_locked, false);
    raw_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&before, 0, sizeof all, 0, 0);
}

void warn(enum warning kind, const char *format, ...) {
    struct early warning = {.kind = kind};
    char *text = warning.text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof warning.text, format, arguments);
    va_end(arguments);
    for (char *at = text; *at; at++)
        if (*at < ' ' || *at > '~') *at = '?';
    if (!has_recorder()) fprintf(stderr, "coreglass: %s\n", text);
    if (owner)
        note(NOTE_WARNING, NUMBERS(kind), text, "", "");
    else if (early_count < COUNT(early))
        early[early_count++] = warning;
}

void start_notes(void) {
    if (owner) return;
    STORE(owner, getpid());
    char command[1024] = "";
    int descriptor = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = read(descriptor, command, sizeof command - 1);
    close(descriptor);
    for (ssize_t index = 0; index < length - 1; index++) command[index] = command[index] ?: ' ';
    note(NOTE_PROCESS, NUMBERS((uint64_t)owner, (uint64_t)time(NULL)), command, "", "");
    for (size_t index = 0; index < early_count; index++)
        note(NOTE_WARNING, NUMBERS(early[index].kind), early[index].text, "", "");
}

void forget_notes(void) {
    chunk = NULL;
    is_locked = false;
    owner = 0;
}
