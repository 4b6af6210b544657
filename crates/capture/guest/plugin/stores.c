/* SPDX-License-Identifier: MIT
 *
 * Logs what the guest's kernel stores, so that the recorder can follow its tasks. */
#include "stores.h"
#include "log.h"
#include "qemu.h"

#include <string.h>

bool is_kernel_code(uint64_t address) {
    uint32_t low = 0, high = shared->kernel_ranges;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (address >= shared->kernel_code[middle].end)
            low = middle + 1;
        else if (address < shared->kernel_code[middle].start)
            high = middle;
        else
            return true;
    }
    return false;
}

bool stored_value(uint32_t details, uint64_t address, size_t size, uint64_t *value) {
    *value = 0;
    if (qemu_plugin_mem_get_value) {
        struct value stored = qemu_plugin_mem_get_value(details);
        memcpy(value, stored.bytes, size);
        return true;
    }
    /* The callback comes after the store, so memory has the value. One that is not aligned may be on two pages. */
    for (size_t done = 0, piece = address % size ? 1 : size; done < size; done += piece) {
        const struct place *place = qemu_plugin_get_hwaddr(details, address + done);
        if (!place || place->is_device || !place->in_host) return false;
        memcpy((uint8_t *)value + done, place->in_host, piece);
    }
    return true;
}
