/* Hands the runtime a table of stubs in place of the program's ocalls. The stubs are part of the
 * hook, so no code is generated. */
#include "hook.h"

#include <errno.h>
#include <stdlib.h>

#define STUBS 8192
#define TEXT(macro) QUOTED(macro)
#define QUOTED(text) #text
enum { STUB_SIZE = 16 };

struct ocalls {
    uint64_t count;
    uintptr_t functions[];
};

/* It is never freed, as the runtime keeps it, but a later enclave may take it over. */
struct table {
    struct table *next;
    const struct ocalls *original;
    struct ocalls *swapped;
    uint32_t first_stub, enclave;
    bool is_free;
};

static struct {
    uint32_t (*function)(void *);
    const struct table *table;
} targets[STUBS];
static struct table *tables;
static uint32_t stubs_taken;

extern const char stubs[] __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n.balign 16\n.type stubs, @function\nstubs:\n.cfi_startproc\n.set stub, 0\n"
        ".rept " TEXT(STUBS) "\nendbr64\nmov $stub, %esi\njmp ocall\n.balign 16\n.set stub, stub + 1\n.endr\n"
        ".cfi_endproc\n.size stubs, . - stubs\n.popsection");

__attribute__((used)) static uint32_t ocall(void *arguments, uint32_t stub) {
    const struct table *table = targets[stub].table;
    uint64_t token = log_call(OCALL, table->enclave, stub - table->first_stub);
    uint32_t status = targets[stub].function(arguments);
    log_return(token, status);
    return status;
}

static struct table *take_table(const struct ocalls *original, uint32_t count) {
    struct table *table = tables;
    while (table && !(table->is_free && table->swapped->count == count)) table = table->next;
    if (!table) {
        if (count > STUBS - stubs_taken) return NULL;
        table = malloc(sizeof *table + sizeof *original + (count + 1) * sizeof(uintptr_t));
        if (!table) return NULL;
        *table = (struct table){.next = tables, .swapped = (struct ocalls *)(table + 1), .first_stub = stubs_taken};
        tables = table;
        stubs_taken += count;
    }
    table->is_free = false;
    table->original = original;
    table->swapped->count = count;
    for (uint32_t index = 0; index < count; index++) {
        uint32_t stub = table->first_stub + index;
        targets[stub].function = (uint32_t(*)(void *))original->functions[index];
        targets[stub].table = table;
        table->swapped->functions[index] = original->functions[index] ? (uintptr_t)stubs + stub * STUB_SIZE : 0;
    }
    return table;
}

struct naming {
    const struct table *table;
    const char *table_name;
};

/* The first address is the table's own, whose name says how the others' start. */
static void note_ocall(void *context, size_t index, const char *name, const char *file, uintptr_t base) {
    struct naming *naming = context;
    if (index == 0) {
        naming->table_name = name;
        return;
    }
    uintptr_t address = naming->table->original->functions[index - 1];
    note(NOTE_OCALL, NUMBERS(naming->table->enclave, index - 1, address - base, address), name, file, naming->table_name);
}

static void adopt(struct enclave *enclave, const struct ocalls *original) {
    /* It has no original, so that nothing is swapped. */
    static struct table none;
    uint32_t count = (uint32_t)original->count;
    struct table *table = take_table(original, count);
    uintptr_t *addresses = table ? malloc((count + 1) * sizeof *addresses) : NULL;
    if (table) table->enclave = enclave->number;
    if (addresses) {
        addresses[0] = (uintptr_t)original;
        for (uint32_t index = 0; index < count; index++) addresses[index + 1] = original->functions[index];
        name_addresses(addresses, count + 1, note_ocall, &(struct naming){table, ""});
        free(addresses);
    }
    STORE(enclave->table, table ?: &none);
}

const void *swap_table(struct enclave *enclave, const void *original) {
    if (RARELY(!original)) return NULL;
    if (RARELY(!LOAD(enclave->table))) {
        int error = errno;
        lock();
        if (!enclave->table && enclave->number) adopt(enclave, original);
        unlock();
        errno = error;
    }
    const struct table *table = LOAD(enclave->table);
    if (RARELY(!table || table->original != original)) {
        static bool has_warned;
        /* The SDK's switchless workers come back with the table that they were given. */
        if (table && table->swapped != original && !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED))
            warn(EVENTS_MISSING, "ocalls are missing: an enclave has several tables of them, or a process over %d in all", STUBS);
        return original;
    }
    return table->swapped;
}

void release_table(struct enclave *enclave) {
    if (enclave->table) enclave->table->is_free = true;
}
