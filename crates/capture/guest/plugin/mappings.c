/* SPDX-License-Identifier: MIT
 *
 * In user mode QEMU maps the guest's files itself, so its own maps say which file code is from. */
#define _GNU_SOURCE
#include "log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { REMEMBERED = 32 };

static struct {
    uintptr_t start, end;
} known[REMEMBERED];
static unsigned count;

void forget_mappings(void) { __atomic_store_n(&count, 0, __ATOMIC_RELAXED); }

void note_mapping(uint64_t address, uintptr_t in_host) {
    unsigned filled = __atomic_load_n(&count, __ATOMIC_RELAXED);
    for (unsigned index = 0; index < filled; index++)
        if (known[index].start <= in_host && in_host < known[index].end) return;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return;
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, maps) > 0) {
        unsigned long start, end, offset;
        int path = 0;
        if (sscanf(line, "%lx-%lx %*s %lx %*s %*s %n", &start, &end, &offset, &path) != 3 || in_host >= end) continue;
        if (start > in_host) break;
        note(MAPPING, address - (in_host - start), end - start, offset, line + path, strcspn(line + path, "\n"));
        filled %= REMEMBERED;
        known[filled].start = start;
        known[filled].end = end;
        __atomic_store_n(&count, filled + 1, __ATOMIC_RELAXED);
        break;
    }
    free(line);
    fclose(maps);
}
