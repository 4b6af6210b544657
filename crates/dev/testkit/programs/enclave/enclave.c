/* An enclave for the stand-in runtime, with the tables that Intel's generator and signer make. */
#include <sgx_error.h>
#include <stddef.h>

#include "script.h"

enum { ECALLS = 7, OCALLS = 5, WAIT = 3, WAKE = 4 };

extern char __ehdr_start[] __attribute__((visibility("hidden")));
static const struct services *runtime;

__attribute__((noipa)) static void enclave_burn_cpu(unsigned long microseconds) {
    for (uint64_t end_ns = runtime->now_ns() + microseconds * 1000; runtime->now_ns() < end_ns;)
        for (volatile int turn = 0; turn < 500; turn++) {}
}

static void act(char letter, unsigned long number, const char *body) {
    uintptr_t heap = (uintptr_t)__ehdr_start + HEAP_OFFSET;
    switch (letter) {
    case 'x':
    case 'y': runtime->ocall((unsigned)(letter - 'x'), body); break;
    case 'z': runtime->switchless_ocall(2, body); break;
    case 'q':
    case 'v': runtime->ocall(letter == 'q' ? WAIT : WAKE, (void *)(number + 1)); break;
    case 'w': enclave_burn_cpu(number); break;
    case 'f': runtime->swap_page(heap + number * PAGE); break;
    case 't':
        while (number--) *(volatile char *)(heap + number * PAGE) = 1;
        break;
    case 'e':
        while (number--) runtime->interrupt();
        break;
    default: __builtin_trap();
    }
}

#define BRIDGE(name)                                                                               \
    __attribute__((noipa)) static sgx_status_t sgx_##name(const char *script) {                    \
        run_script(script, act);                                                                   \
        return SGX_SUCCESS;                                                                        \
    }

BRIDGE(ecall_a)
BRIDGE(ecall_b)
BRIDGE(ecall_c)
BRIDGE(ecall_private)
BRIDGE(ecall_unchecked)
BRIDGE(ecall_switchless)
BRIDGE(sl_init_switchless)

__attribute__((used)) const struct {
    size_t count;
    struct {
        sgx_status_t (*function)(const char *);
        uint8_t is_private, is_switchless;
    } entries[ECALLS];
} g_ecall_table = {ECALLS,
                   {{sgx_ecall_a, 0, 0}, {sgx_ecall_b, 0, 0}, {sgx_ecall_c, 0, 0}, {sgx_ecall_private, 1, 0},
                    {sgx_ecall_unchecked, 0, 0}, {sgx_ecall_switchless, 0, 1}, {sgx_sl_init_switchless, 0, 0}}};

__attribute__((used)) const struct {
    size_t count;
    uint8_t allowed[OCALLS][ECALLS];
} g_dyn_entry_table = {OCALLS, {{0}, {0, 1, 1, 1}}};

__attribute__((used, section(".note.sgxmeta"), aligned(4))) static const struct {
    uint32_t name_size, size, kind;
    char name[4];
    uint64_t magic, unused[4], enclave_size;
} metadata = {4, 48, 1, "sgx", 0x86A80294635D0E4C, {0}, ENCLAVE_SIZE};

sgx_status_t enclave_entry(const struct services *services, int index, const char *script) {
    runtime = services;
    if (index < 0 || index >= ECALLS) return SGX_ERROR_INVALID_FUNCTION;
    return g_ecall_table.entries[index].function(script);
}
