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

unsigned moves_stack_pointer(const char *target, const uint8_t *bytes, size_t size) {
    uint32_t word = first_word(bytes, size);
    if (!strncmp(target, "riscv", 5)) {
        if (size == 2) return (word & 0xff83) == 0x8102 && word & 0x7c ? LOADS /* c.mv sp */ : (word & 0xc07f) == 0xc00a ? SAVES : 0;
        return (word & 0x1f0007f) == 0x200023 ? SAVES : (word & 0xfff) == 0x103 || (word & 0xfff07fff) == 0x113 ? LOADS : 0;
    }
    /* mov, between rsp and memory or another register */
    if (!strcmp(target, "x86_64") && (word & 0x38fdfe) == 0x208948) return word & 0x200 ? LOADS : SAVES;
    if (!strcmp(target, "x86_64")) return (word & 0xc7fffb) == 0xc48948 ? LOADS : 0;
    if (strcmp(target, "aarch64") || (word & 0xfffffc00) != 0x91000000 /* mov */) return 0;
    unsigned to = word & 31, from = word >> 5 & 31;
    return to == 29 || from == 29 ? 0 : to == 31 ? LOADS : from == 31 ? SAVES : 0;
}

bool stores_to_stack(const char *target, const uint8_t *bytes, size_t size) {
    uint32_t word = first_word(bytes, size);
    if (!strncmp(target, "riscv", 5))
        return size == 2 ? (word & 0xc003) == 0xc002 /* c.swsp, c.sdsp */ : (word & 0xf807f) == 0x10023 /* a store by sp */;
    /* Thumb's push, and str by sp */
    return !strcmp(target, "arm") && size == 2 && ((word & 0xfe00) == 0xb400 || (word & 0xf800) == 0x9000);
}

static bool is_thumb_arithmetic(uint32_t first, uint32_t second) {
    if (first < 0xe800) return first < 0x4700 || first >> 12 == 0xa || first >> 8 == 0xb0 || first >> 8 == 0xb2 || first >> 8 == 0xbf;
    return first >> 9 == 0x75 /* with a shifted register */ || (first >> 11 == 0x1e && second < 0x8000) /* with a constant */
           || (first >= 0xfa00 && first < 0xfb90); /* with registers, but for division */
}

/* Only the integer arithmetic of RISC-V and Thumb is told apart. An encoding that the CPU lacks traps, but
 * QEMU has then ended the block at it. */
bool may_cut_block(const char *target, bool is_thumb, const uint8_t *bytes, size_t size) {
    uint32_t word = first_word(bytes, size);
    if (is_thumb) return !is_thumb_arithmetic(word & 0xffff, word >> 16);
    if (strncmp(target, "riscv", 5)) return true;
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
