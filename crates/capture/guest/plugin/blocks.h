/* SPDX-License-Identifier: MIT */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The id of the block of `count` instructions that the guest has at `address`, and QEMU at `in_host` unless
 * that is 0. The recorder is told of it once. Gives 0 if there are no ids left. */
uint32_t block_id(bool is_system, uint64_t address, uintptr_t in_host, const uint8_t *bytes, uint32_t size, size_t count);
