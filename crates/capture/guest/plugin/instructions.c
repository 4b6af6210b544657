/* SPDX-License-Identifier: MIT
 *
 * The little that the plugin must know of a guest's instructions. */
#include "instructions.h"

#include <string.h>

static uint32_t first_word(const uint8_t *bytes, size_t size) {
    uint32_t word = 0;
    memcpy(&word, bytes, size < sizeof word ? size : sizeof word);
    return word;
}

bool restores_task(const char *target, const uint8_t *bytes, size_t size) {
    uint32_t word = first_word(bytes, size);
    if (!strncmp(target, "riscv", 5)) return word == 0x30200073 || word == 0x10200073; /* mret, sret */
    if (!strcmp(target, "x86_64") || !strcmp(target, "i386")) return size <= 2 && bytes[size - 1] == 0xcf && (size == 1 || bytes[0] == 0x48); /* iret */
    return word == 0xd69f03e0                   /* eret */
           || (word & 0xfffffff0) == 0x8809f380 /* msr psp */
           || (word & 0xfe508000) == 0xe8508000 /* ldm with pc and ^ */
           || (word & 0xfe50ffff) == 0xf8100a00 /* rfe */
           || word == 0xe1b0f00e;               /* movs pc, lr */
}

bool stores_to_stack(const char *target, const uint8_t *bytes, size_t size) {
    uint32_t word = first_word(bytes, size);
    if (!strncmp(target, "riscv", 5))
        return size == 2 ? (word & 0xc003) == 0xc002 /* c.swsp, c.sdsp */ : (word & 0xf807f) == 0x10023 /* a store by sp */;
    /* Thumb's push, and str by sp */
    return !strcmp(target, "arm") && size == 2 && ((word & 0xfe00) == 0xb400 || (word & 0xf800) == 0x9000);
}

/* Only RISC-V's integer arithmetic is told apart: on Arm, counting every instruction costs nothing
 * measurable. An encoding that the CPU lacks traps, but QEMU has then ended the block at it. */
bool may_cut_block(const char *target, const uint8_t *bytes, size_t size) {
    if (strncmp(target, "riscv", 5)) return true;
    uint32_t word = first_word(bytes, size);
    if (size == 4) return (word & 0x57) != 0x13 /* op, op-imm and their 32-bit forms */ && (word & 0x7f) != 0x37 /* lui */;
    switch (word & 0xe003) {
    case 0x0000: /* c.addi4spn */
    case 0x0001: /* c.addi */
    case 0x0002: /* c.slli */
    case 0x4001: /* c.li */
    case 0x6001: /* c.lui, c.addi16sp */
    case 0x8001: /* c.srli, c.andi, c.sub and the like */
        return false;
    case 0x8002: /* c.mv and c.add have a second register, and c.jr and c.ebreak do not */
        return !(word & 0x7c);
    default:
        return true;
    }
}
