/* SPDX-License-Identifier: MIT
 *
 * `target` is QEMU's name for the guest's architecture. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An instruction that ends a switch of tasks. Where its block loads from tells tasks apart. */
bool restores_task(const char *target, const uint8_t *bytes, size_t size);
/* Whether an instruction SAVES the stack pointer, or LOADS it. Where a block that does both stores and loads
 * tells which stack it has left, and which it goes to. */
enum { SAVES = 1, LOADS };
unsigned moves_stack_pointer(const char *target, const uint8_t *bytes, size_t size);
/* A common form of store by the stack pointer, which is to no kernel's data. */
bool stores_to_stack(const char *target, const uint8_t *bytes, size_t size);
/* Whether the CPU can leave a block at this instruction, by a fault or to redo an access to a device. */
bool may_cut_block(const char *target, bool is_thumb, const uint8_t *bytes, size_t size);
