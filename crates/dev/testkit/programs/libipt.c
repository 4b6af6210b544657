// Decodes Intel PT packets with libipt. It prints each instruction's address, or with "blocks"
// only how many there are. Each line of SECTIONS is an address, a size and an offset in CODE.
// usage: libipt instructions|blocks PACKETS CODE SECTIONS
#include <fcntl.h>
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void load(struct pt_image *image, const char *code, const char *list) {
    struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);
    FILE *sections = fopen(list, "r");
    uint64_t address, size, offset;
    // Without room in this cache, libipt would unmap a section whenever the flow leaves it.
    if (!sections || pt_iscache_set_limit(cache, UINT64_MAX) < 0) exit(2);
    while (fscanf(sections, "%" SCNu64 " %" SCNu64 " %" SCNu64, &address, &size, &offset) == 3) {
        int section = pt_iscache_add_file(cache, code, offset, size, address);
        if (section < 0 || pt_image_add_cached(image, cache, section, NULL) < 0) exit(2);
    }
    fclose(sections);
}

static int instructions(const struct pt_config *config, char **words) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    load(pt_insn_get_image(decoder), words[3], words[4]);
    int status = pt_insn_sync_forward(decoder);
    while (status >= 0) {
        struct pt_event event;
        struct pt_insn instruction = {0};
        if (status & pts_event_pending) {
            status = pt_insn_event(decoder, &event, sizeof event);
            continue;
        }
        status = pt_insn_next(decoder, &instruction, sizeof instruction);
        if (instruction.iclass != ptic_error) printf("%" PRIx64 "\n", instruction.ip);
    }
    return status;
}

static int blocks(const struct pt_config *config, char **words) {
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    uint64_t count = 0;
    load(pt_blk_get_image(decoder), words[3], words[4]);
    int status = pt_blk_sync_forward(decoder);
    while (status >= 0) {
        struct pt_event event;
        struct pt_block block = {0};
        if (status & pts_event_pending) {
            status = pt_blk_event(decoder, &event, sizeof event);
            continue;
        }
        status = pt_blk_next(decoder, &block, sizeof block);
        count += block.ninsn;
    }
    printf("%" PRIu64 "\n", count);
    return status;
}

int main(int count, char **words) {
    struct stat file;
    struct pt_config config;
    int packets = count == 5 ? open(words[2], O_RDONLY) : -1;
    if (packets < 0 || fstat(packets, &file) < 0) return 2;
    pt_config_init(&config);
    config.begin = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, packets, 0);
    config.end = config.begin + file.st_size;
    int status = strcmp(words[1], "blocks") ? instructions(&config, words) : blocks(&config, words);
    if (status != -pte_eos) fprintf(stderr, "libipt: %s\n", pt_errstr(pt_errcode(status)));
    return status != -pte_eos;
}
