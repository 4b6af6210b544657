// libipt_encoder PACKETS CODE ADDRESS: encodes the packets that the input lists, a name and two
// numbers each, with libipt. Then it decodes them, and prints each instruction's address, and the
// time whenever tracing comes on.
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint8_t bytes[1 << 20];

static struct pt_packet packet_of(const char *name, uint64_t a, uint64_t b) {
#define PACKET(text, kind, ...)                                                                    \
    if (strcmp(name, text) == 0)                                                                   \
    return (struct pt_packet){.type = kind, __VA_ARGS__}
#define WITH_ADDRESS(text, kind) PACKET(text, kind, .payload.ip = {(enum pt_ip_compression)b, a})
    WITH_ADDRESS("tip", ppt_tip);
    WITH_ADDRESS("pge", ppt_tip_pge);
    WITH_ADDRESS("pgd", ppt_tip_pgd);
    WITH_ADDRESS("fup", ppt_fup);
    PACKET("tnt", b > 6 ? ppt_tnt_64 : ppt_tnt_8, .payload.tnt = {(uint8_t)b, a});
    PACKET("mode", ppt_mode, .payload.mode = {.leaf = pt_mol_exec, .bits.exec = {.csl = a == 64, .csd = a == 32}});
    PACKET("tsx", ppt_mode, .payload.mode = {.leaf = pt_mol_tsx, .bits.tsx = {.intx = a > 0, .abrt = b > 0}});
    PACKET("tsc", ppt_tsc, .payload.tsc = {a});
    PACKET("tma", ppt_tma, .payload.tma = {(uint16_t)a, (uint16_t)b});
    PACKET("mtc", ppt_mtc, .payload.mtc = {(uint8_t)a});
    PACKET("cyc", ppt_cyc, .payload.cyc = {a});
    PACKET("cbr", ppt_cbr, .payload.cbr = {(uint8_t)a});
    PACKET("mnt", ppt_mnt, .payload.mnt = {a});
    PACKET("psb", ppt_psb, .size = 0);
    PACKET("psbend", ppt_psbend, .size = 0);
    PACKET("ovf", ppt_ovf, .size = 0);
    PACKET("pad", ppt_pad, .size = 0);
    exit(2);
}

static int decode(const struct pt_config *config, const char *code, uint64_t address) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    if (pt_image_add_file(pt_insn_get_image(decoder), code, 0, UINT32_MAX, NULL, address) < 0) exit(2);
    int status = pt_insn_sync_forward(decoder);
    while (status >= 0) {
        struct pt_event event = {0};
        struct pt_insn instruction = {0};
        if (status & pts_event_pending) {
            status = pt_insn_event(decoder, &event, sizeof event);
            if (status >= 0 && event.type == ptev_enabled) printf("on %" PRIx64 "\n", event.tsc);
            if (status >= 0 && event.type == ptev_overflow) puts("overflow 0");
            continue;
        }
        status = pt_insn_next(decoder, &instruction, sizeof instruction);
        if (instruction.iclass != ptic_error) printf("ran %" PRIx64 "\n", instruction.ip);
    }
    if (status != -pte_eos) fprintf(stderr, "libipt: %s\n", pt_errstr(pt_errcode(status)));
    return status != -pte_eos;
}

int main(int count, char **words) {
    struct pt_config config;
    pt_config_init(&config);
    config.begin = bytes, config.end = bytes + sizeof bytes;
    config.cpuid_0x15_eax = 2, config.cpuid_0x15_ebx = 100, config.mtc_freq = 3, config.nom_freq = 24;
    struct pt_encoder *encoder = pt_alloc_encoder(&config);
    char name[16];
    uint64_t a, b, size = 0;
    while (scanf("%15s %" SCNu64 " %" SCNu64, name, &a, &b) == 3) {
        struct pt_packet packet = packet_of(name, a, b);
        if (pt_enc_next(encoder, &packet) < 0) return 2;
    }
    pt_enc_get_offset(encoder, &size);
    config.end = bytes + size;
    FILE *out = count == 4 ? fopen(words[1], "w") : NULL;
    if (!out) return 2;
    fwrite(bytes, 1, size, out);
    return fclose(out) || decode(&config, words[2], strtoull(words[3], NULL, 10));
}
