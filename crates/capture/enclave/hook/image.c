/* Reads names out of ELF files, so that a log needs no other file. Any offset in them may be wrong. */
#include "hook.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_CALLS = 1 << 16, SIZE_IN_METADATA = 40 };
static const uint64_t METADATA_MAGIC = 0x86a80294635d0e4c;

struct ecall_entry {
    uint64_t address;
    uint8_t is_private, is_switchless, unused[6];
};

struct image map_image(const char *path) {
    struct stat file;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return (struct image){0};
    void *bytes = fstat(descriptor, &file) ? MAP_FAILED : mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (bytes == MAP_FAILED) return (struct image){0};
    return (struct image){bytes, (size_t)file.st_size};
}

void unmap_image(struct image image) {
    if (image.bytes) munmap((void *)image.bytes, image.size);
}

static struct image part(struct image whole, uint64_t offset, uint64_t size) {
    return offset <= whole.size && size <= whole.size - offset ? (struct image){whole.bytes + offset, size} : (struct image){0};
}

/* A copy, as a buffer need not be aligned. */
static bool element(struct image array, uint64_t index, void *out, size_t size) {
    if (index >= array.size / size) return false;
    memcpy(out, array.bytes + index * size, size);
    return true;
}
#define ELEMENT(array, index, out) element(array, index, &(out), sizeof(out))

static bool section(struct image image, uint64_t index, Elf64_Shdr *out) {
    Elf64_Ehdr file;
    return ELEMENT(image, 0, file) && !memcmp(file.e_ident, ELFMAG, SELFMAG) &&
           ELEMENT(part(image, file.e_shoff, file.e_shnum * sizeof *out), index, *out);
}

static struct image contents(struct image image, const Elf64_Shdr *of) {
    if (of->sh_type == SHT_NOBITS) return (struct image){0};
    return part(image, of->sh_offset, of->sh_size);
}

struct symbols {
    struct image entries, names;
};

static struct symbols symbols_of(struct image image) {
    Elf64_Shdr table, names;
    for (uint64_t index = 0; section(image, index, &table); index++)
        if (table.sh_type == SHT_SYMTAB && section(image, table.sh_link, &names))
            return (struct symbols){contents(image, &table), contents(image, &names)};
    return (struct symbols){0};
}

static const char *name_of(struct symbols symbols, const Elf64_Sym *symbol) {
    bool is_whole = symbol->st_name < symbols.names.size && !symbols.names.bytes[symbols.names.size - 1];
    return is_whole ? (const char *)symbols.names.bytes + symbol->st_name : "";
}

/* A variable's first value, and its address. */
static struct image variable(struct image image, const char *name, uint64_t *address) {
    struct symbols symbols = symbols_of(image);
    Elf64_Sym symbol;
    Elf64_Shdr home;
    for (uint64_t index = 0; ELEMENT(symbols.entries, index, symbol); index++)
        if (!strcmp(name_of(symbols, &symbol), name) && section(image, symbol.st_shndx, &home)) {
            *address = symbol.st_value;
            return part(contents(image, &home), symbol.st_value - home.sh_addr, symbol.st_size);
        }
    return (struct image){0};
}

/* One pass, as a program may have a million symbols. */
static void find_names(struct image image, uintptr_t base, const uintptr_t *addresses, size_t count, const char **names) {
    struct symbols symbols = symbols_of(image);
    uint8_t maybe[1 << 12] = {0};
    for (size_t index = 0; index < count; index++) maybe[(addresses[index] - base) / 16 % sizeof maybe] = true;
    Elf64_Sym symbol;
    for (uint64_t at = 0; ELEMENT(symbols.entries, at, symbol); at++)
        for (size_t index = 0; symbol.st_size && maybe[symbol.st_value / 16 % sizeof maybe] && index < count; index++)
            if (addresses[index] - base == symbol.st_value) {
                /* A linker may fold calls with the same code into one, which then has no one name. */
                names[index] = names[index] ? "" : name_of(symbols, &symbol);
            }
}

uint64_t enclave_size(struct image image) {
    Elf64_Shdr it;
    uint64_t size;
    for (uint64_t index = 0; section(image, index, &it); index++) {
        struct image bytes = contents(image, &it);
        const uint8_t *magic = it.sh_type == SHT_NOTE && bytes.size ? memmem(bytes.bytes, bytes.size, &METADATA_MAGIC, 8) : NULL;
        if (magic && ELEMENT(part(bytes, (size_t)(magic - bytes.bytes) + SIZE_IN_METADATA, 8), 0, size)) return size;
    }
    return 0;
}

/* The compiled allow lists: a count of ocalls, then a byte for each ocall and ecall. */
static void note_allowed(struct image image, uint32_t enclave, uint64_t ecalls) {
    uint64_t address, ocalls;
    struct image table = variable(image, "g_dyn_entry_table", &address);
    if (!ELEMENT(table, 0, ocalls) || ocalls > MOST_CALLS || 8 + ocalls * ecalls > table.size) return;
    note(NOTE_ALLOW, NUMBERS(enclave), "", "", "");
    for (uint64_t at = 0; at < ocalls * ecalls; at++)
        if (table.bytes[8 + at]) note(NOTE_ALLOW, NUMBERS(enclave, at / ecalls, at % ecalls), "", "", "");
}

void note_ecalls(struct image image, uint32_t enclave) {
    uint64_t start = 0, count;
    struct image table = variable(image, "g_ecall_table", &start);
    struct ecall_entry entry = {0};
    /* An encrypted enclave has noise here. */
    if (!ELEMENT(table, 0, count) || count > MOST_CALLS || table.size != 8 + count * sizeof entry) return;
    table = part(table, 8, table.size - 8);
    uintptr_t *addresses = calloc(count + 1, sizeof *addresses);
    const char **names = calloc(count + 1, sizeof *names);
    if (addresses && names) {
        for (uint64_t index = 0; ELEMENT(table, index, entry); index++) addresses[index] = entry.address;
        Elf64_Shdr it;
        Elf64_Rela relocation;
        for (uint64_t index = 0; section(image, index, &it); index++)
            for (uint64_t at = 0; it.sh_type == SHT_RELA && ELEMENT(contents(image, &it), at, relocation); at++) {
                uint64_t offset = relocation.r_offset - start - 8;
                if (offset < table.size && ELF64_R_TYPE(relocation.r_info) == R_X86_64_RELATIVE)
                    addresses[offset / sizeof entry] = (uintptr_t)relocation.r_addend;
            }
        find_names(image, 0, addresses, count, names);
        for (uint64_t index = 0; ELEMENT(table, index, entry); index++)
            note(NOTE_ECALL, NUMBERS(enclave, index, addresses[index], entry.is_private, entry.is_switchless),
                 names[index] ?: "", "", "");
        note_allowed(image, enclave, count);
    }
    free(addresses);
    free(names);
}

struct holder {
    uintptr_t address, base;
    const char *path;
};

static int find_holder(struct dl_phdr_info *file, size_t size, void *wanted) {
    struct holder *holder = wanted;
    (void)size;
    for (const Elf64_Phdr *it = file->dlpi_phdr; it < file->dlpi_phdr + file->dlpi_phnum; it++)
        if (it->p_type == PT_LOAD && holder->address - file->dlpi_addr - it->p_vaddr < it->p_memsz)
            *holder = (struct holder){holder->address, file->dlpi_addr, file->dlpi_name};
    return holder->path != NULL;
}

/* Names addresses of the program, which are all in the file that has the first. */
void name_addresses(const uintptr_t *addresses, size_t count, named_fn *named, void *context) {
    /* Unlike dladdr, this does not wait for another thread's dlopen to finish. */
    struct holder holder = {.address = addresses[0]};
    struct image image = {0};
    const char *path = "";
    if (dl_iterate_phdr(find_holder, &holder)) {
        path = holder.path[0] ? holder.path : program_invocation_name;
        image = map_image(holder.path[0] ? holder.path : "/proc/self/exe");
    }
    uintptr_t base = holder.base;
    const char **names = calloc(count, sizeof *names);
    if (names) find_names(image, base, addresses, count, names);
    for (size_t index = 0; index < count; index++) named(context, index, names && names[index] ? names[index] : "", path, base);
    free(names);
    unmap_image(image);
}
