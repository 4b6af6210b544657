/* SPDX-License-Identifier: MIT */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

bool is_kernel_code(uint64_t address);
/* For use in the callback of a store of at most 8 bytes. It gives false if that was not to memory. */
bool stored_value(uint32_t details, uint64_t address, size_t size, uint64_t *value);
