/*
 * jit map|late-map|dump|silent MS: generates two functions at one address, one after the other, and
 * runs the first three times as long. It names them as it goes, at exit, in a jitdump, or never.
 */
#include "spin.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
/* push rbp; mov rbp, rsp; 1: imul rax, rax; dec rdi; jnz 1b; pop rbp; ret */
static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0x0f, 0xaf, 0xc0,
                                     0x48, 0xff, 0xcf, 0x75, 0xf7, 0x5d, 0xc3};
#else
/* stp fp, lr, [sp, -16]!; mov fp, sp; 1: mul x1, x1, x1; subs x0, x0, 1; b.ne 1b; ldp; ret */
static const uint32_t code[] = {0xa9bf7bfd, 0x910003fd, 0x9b017c21, 0xf1000400,
                                0x54ffffc1, 0xa8c17bfd, 0xd65f03c0};
#endif

static FILE *names;

static void put32(uint32_t value) { fwrite(&value, 4, 1, names); }
static void put64(uint64_t value) { fwrite(&value, 8, 1, names); }

static void put_record(uint32_t kind, size_t body_size) {
    put32(kind);
    put32((uint32_t)(16 + body_size));
    put64((uint64_t)(clock_ms(CLOCK_MONOTONIC) * 1e6));
}

static void open_names(int dump) {
    char path[64];
    snprintf(path, sizeof path, dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    names = fopen(path, "w+");
    if (!names)
        abort();
    printf("%s\n", path);
    if (dump) {
        const uint32_t header[10] = {0x4a695444, 1, 40, 0, 0, (uint32_t)getpid()};
        fwrite(header, sizeof header, 1, names);
        mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(names), 0);
    }
}

static void announce(int dump, const char *name, uintptr_t address) {
    static uint64_t index;
    if (dump) {
        put_record(2, 32 + sizeof "script.js");
        put64(address), put64(1), put64(address), put32(42), put32(0);
        fwrite("script.js", sizeof "script.js", 1, names);
        put_record(0, 40 + strlen(name) + 1 + sizeof code);
        put64(0), put64(address), put64(address), put64(sizeof code), put64(index++);
        fwrite(name, strlen(name) + 1, 1, names);
        fwrite(code, sizeof code, 1, names);
    } else {
        fprintf(names, "%lx %zx %s\n", address, sizeof code, name);
    }
    fflush(names);
}

FRAME void run_generated(void (*function)(long), double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        function(500000);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    int dump = strcmp(argv[1], "dump") == 0, prompt = dump || strcmp(argv[1], "map") == 0;
    char *memory = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
    memcpy(memory, code, sizeof code);
    __builtin___clear_cache(memory, memory + sizeof code);
    if (prompt)
        open_names(dump);
    for (int second = 0; second < 2; second++) {
        if (prompt)
            announce(dump, second ? "JS:*second b.js:2" : "JS:*first a.js:1", (uintptr_t)memory);
        run_generated((void (*)(long))memory, atof(argv[2]) * (second ? 0.25 : 0.75));
    }
    if (strcmp(argv[1], "late-map") == 0) {
        open_names(0);
        announce(0, "named at exit", (uintptr_t)memory);
    }
    return 0;
}
