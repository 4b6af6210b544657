/* SPDX-License-Identifier: MIT
 *
 * Numbers the blocks, which QEMU translates many times over. In a machine, programs may have the same bytes at
 * the same address, and a kernel patches its own. So a block is known by the page around it too, from which
 * the recorder tells whose it is. */
#include "blocks.h"
#include "log.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1 << 16, PAGE = 4096 };

/* A page is kept as a block of no bytes. */
struct block {
    struct block *next;
    uint64_t address, page;
    uint32_t id, size;
    uint8_t bytes[];
};

static struct block *blocks[BUCKETS];

/* Gives the one that there is, or a new one that has no id. */
static struct block *find(uint64_t address, uint64_t page, const uint8_t *bytes, uint32_t size) {
    struct block **bucket = &blocks[(address / 2 + page + size * 0x9e37u) % BUCKETS], *block;
    for (block = *bucket; block; block = block->next)
        if (block->address == address && block->page == page && block->size == size && !memcmp(block->bytes, bytes, size)) return block;
    if (!(block = malloc(sizeof *block + size))) return NULL;
    *block = (struct block){*bucket, address, page, 0, size};
    memcpy(block->bytes, bytes, size);
    return *bucket = block;
}

/* Gives a digest of the page and its place, which is never 0. All of a page of the host's can be read. */
static uint64_t note_page(uint64_t address, uintptr_t in_host) {
    const uint64_t *words = (const uint64_t *)(in_host - in_host % PAGE);
    uint64_t start = address - in_host % PAGE, digest = start;
    for (size_t index = 0; index < PAGE / sizeof *words; index++) digest = (digest << 23 | digest >> 41) * 0x9e3779b97f4a7c15 + words[index];
    struct block *page = find(start, digest |= 1, (const uint8_t *)words, 0);
    if (page && !page->id++) note(CODE_PAGE, digest, start, 0, words, PAGE);
    return digest;
}

uint32_t block_id(bool is_system, uint64_t address, uintptr_t in_host, const uint8_t *bytes, uint32_t size, size_t count) {
    static uint32_t last_id;
    lock();
    uint64_t page = is_system && in_host ? note_page(address, in_host) : 0;
    struct block *block = size ? find(address, page, bytes, size) : NULL;
    if (block && !block->id && last_id + 1 < 1u << ID_BITS) {
        block->id = ++last_id;
        if (!is_system) note_mapping(address, in_host ?: address);
        if (page) note(IN_PAGE, page, 0, 0, bytes, 0);
        note(BLOCK, block->id, address, count, bytes, size);
    }
    uint32_t id = block ? block->id : 0;
    unlock();
    if (size && !id) stop(TOO_MANY_BLOCKS);
    return id;
}
