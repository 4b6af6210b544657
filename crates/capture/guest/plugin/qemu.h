/* SPDX-License-Identifier: MIT
 *
 * The functions that the plugin imports from QEMU. Those that only some versions have are weak. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#define OPTIONAL __attribute__((weak))

struct qemu_info {
    const char *target;
    int oldest_api, api;
    bool is_system;
    int cpus, most_cpus;
};

/* GLib's arrays both start like this. */
struct array {
    void *items;
    unsigned length;
};

struct score {
    void *board;
    size_t offset;
};

/* Where an access went, as QEMU 6.0 to 8.1 have it. The API keeps it opaque, but has no other way to a value. */
struct place {
    bool is_device, is_store;
    const void *in_host;
};

struct value {
    int type;
    _Alignas(8) uint8_t bytes[16];
};

enum { NO_REGISTERS, READS_REGISTERS };
enum { STORES = 2, LOADS_AND_STORES };
enum { INLINE_ADD };

typedef void run_fn(unsigned cpu, void *data);
typedef void access_fn(unsigned cpu, uint32_t details, uint64_t address, void *data);
/* Up to API 6 these get the plugin's id and then their subject. From 7 they get the subject and then
 * the data that they were registered with, which earlier versions ignore. */
typedef void event_fn(uintptr_t first, uintptr_t second);
typedef void register_fn(uint64_t plugin, event_fn *, void *data);

register_fn qemu_plugin_register_vcpu_tb_trans_cb, qemu_plugin_register_vcpu_init_cb, qemu_plugin_register_vcpu_exit_cb,
    qemu_plugin_register_vcpu_idle_cb, qemu_plugin_register_vcpu_resume_cb, qemu_plugin_register_vcpu_syscall_ret_cb;
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, run_fn *, int registers, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(void *instruction, run_fn *, int registers, void *data);
void qemu_plugin_register_vcpu_mem_cb(void *instruction, access_fn *, int registers, int kinds, void *data);
size_t qemu_plugin_tb_n_insns(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t index);
uint64_t qemu_plugin_insn_vaddr(const void *instruction);
void *qemu_plugin_insn_haddr(const void *instruction);
size_t qemu_plugin_insn_size(const void *instruction);
/* Up to API 2 it gives a pointer to the bytes. From 3 it copies them. */
const void *qemu_plugin_insn_data(const void *instruction, void *out, size_t room);
bool qemu_plugin_mem_is_store(uint32_t details);
unsigned qemu_plugin_mem_size_shift(uint32_t details);
const struct place *qemu_plugin_get_hwaddr(uint32_t details, uint64_t address);

/* API 1 alone. */
OPTIONAL void qemu_plugin_register_vcpu_insn_exec_inline(void *instruction, int operation, void *counter, uint64_t amount);

/* From API 2. */
OPTIONAL void qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(void *instruction, int operation, struct score, uint64_t amount);
OPTIONAL void *qemu_plugin_scoreboard_new(size_t size);
OPTIONAL void *qemu_plugin_scoreboard_find(void *board, unsigned cpu);
OPTIONAL struct array *qemu_plugin_get_registers(void);
OPTIONAL void qemu_plugin_read_register(void *handle, struct array *out);
OPTIONAL struct array *g_byte_array_new(void);
OPTIONAL void g_byte_array_set_size(struct array *, unsigned length);
OPTIONAL unsigned g_array_get_element_size(struct array *);

/* No part of the API. A QEMU that has modules exports it, and `current_cpu`. */
OPTIONAL void *qemu_get_cpu(int index);

/* From API 4. */
OPTIONAL struct value qemu_plugin_mem_get_value(uint32_t details);

#pragma GCC visibility pop
