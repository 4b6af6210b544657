/* A stand-in for the runtime of Intel's SDK, which no registry has. It has Intel's prototypes, and
 * loads an enclave into memory as the simulator does. It protects nothing.
 *
 * With STAND_IN_HARDWARE set it also looks as SGX does from outside: the enclave is a mapping named
 * after the driver, every entry and resume passes one ENCLU, and two functions are the driver's.
 */
#define _GNU_SOURCE
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sgx_edger8r.h>
#include <sgx_urts.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "script.h"

enum { MOST_ENCLAVES = 16, FIRST_ID = 2, EVENTS = 4, EENTER = 2, ERESUME = 3, ENCLU_SIZE = 3 };

struct ocalls {
    size_t count;
    sgx_status_t (*functions[])(const void *);
};

static struct enclave {
    uint8_t *memory;
    sgx_status_t (*entry)(const struct services *, int, const void *);
    /* Intel's runtime keeps the first that it is given. */
    const struct ocalls *table;
} enclaves[MOST_ENCLAVES];
static unsigned made;
static bool is_hardware;
static sem_t events[EVENTS];
static __thread struct enclave *current;

void __vdso_sgx_enter_enclave(int leaf);
__asm__(".text\n.globl __vdso_sgx_enter_enclave\n.type __vdso_sgx_enter_enclave, @function\n"
        "__vdso_sgx_enter_enclave:\n.cfi_startproc\nmov %edi, %eax\nenclu\nret\n.cfi_endproc");

static void skip_enclu(int number, siginfo_t *details, void *context) {
    (void)number, (void)details;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += ENCLU_SIZE;
}

struct epc_page {
    uint64_t flags;
    const uintptr_t *owner;
};

__attribute__((noipa)) void stand_in_eldu(const uintptr_t *page) { (void)page; }

__attribute__((noipa)) void stand_in_ewb(const struct epc_page *page) { (void)page; }

static uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void swap_page(uintptr_t address) {
    stand_in_ewb(&(struct epc_page){0, &address});
    stand_in_eldu(&address);
}

static void interrupt(void) { __vdso_sgx_enter_enclave(ERESUME); }

static uint32_t ocall(unsigned index, const void *arguments) {
    sgx_status_t status = current->table->functions[index](arguments);
    if (is_hardware) __vdso_sgx_enter_enclave(EENTER);
    return status;
}

struct job {
    sgx_status_t (*function)(const void *);
    const void *arguments;
};

static void *work(void *job) {
    ((struct job *)job)->function(((struct job *)job)->arguments);
    return NULL;
}

static uint32_t switchless_ocall(unsigned index, const void *arguments) {
    pthread_t worker;
    struct job job = {current->table->functions[index], arguments};
    return pthread_create(&worker, NULL, work, &job) || pthread_join(worker, NULL);
}

static sgx_status_t enter(sgx_enclave_id_t id, int index, const void *table, void *arguments) {
    static const struct services services = {ocall, switchless_ocall, now_ns, interrupt, swap_page};
    if (id - FIRST_ID >= made || !enclaves[id - FIRST_ID].memory) return SGX_ERROR_INVALID_ENCLAVE_ID;
    struct enclave *outer = current;
    current = &enclaves[id - FIRST_ID];
    if (!current->table) current->table = table;
    if (is_hardware) __vdso_sgx_enter_enclave(EENTER);
    sgx_status_t status = current->entry(&services, index, arguments);
    current = outer;
    return status;
}

sgx_status_t sgx_ecall(const sgx_enclave_id_t id, const int index, const void *table, void *arguments) {
    return enter(id, index, table, arguments);
}

sgx_status_t sgx_ecall_switchless(const sgx_enclave_id_t id, const int index, const void *table, void *arguments) {
    return enter(id, index, table, arguments);
}

int sgx_thread_wait_untrusted_event_ocall(const void *self) {
    while (sem_wait(&events[(uintptr_t)self % EVENTS])) {}
    return 0;
}

int sgx_thread_set_untrusted_event_ocall(const void *waiter) { return sem_post(&events[(uintptr_t)waiter % EVENTS]); }

static uint8_t *reserve(void) {
    if (is_hardware) {
        int device = memfd_create("/dev/sgx_enclave", MFD_CLOEXEC);
        if (ftruncate(device, ENCLAVE_SIZE)) abort();
        return mmap(NULL, ENCLAVE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, device, 0);
    }
    /* Guards keep the kernel from joining it to its neighbours. */
    uint8_t *guarded = mmap(NULL, ENCLAVE_SIZE + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(guarded + PAGE, ENCLAVE_SIZE, PROT_READ | PROT_WRITE);
    madvise(guarded + PAGE, ENCLAVE_SIZE, MADV_NOHUGEPAGE);
    return guarded + PAGE;
}

static sgx_status_t load(const uint8_t *image, sgx_enclave_id_t *id) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Phdr *segments = (const void *)(image + header->e_phoff), *end = segments + header->e_phnum;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    uint8_t *memory = reserve();
    for (const Elf64_Phdr *it = segments; it < end; it++)
        if (it->p_type == PT_LOAD) memcpy(memory + it->p_vaddr, image + it->p_offset, it->p_filesz);
    for (const Elf64_Shdr *it = sections; it < sections + header->e_shnum; it++) {
        const Elf64_Rela *relocations = (const void *)(image + it->sh_offset);
        for (size_t index = 0; it->sh_type == SHT_RELA && index < it->sh_size / sizeof *relocations; index++)
            *(uint8_t **)(void *)(memory + relocations[index].r_offset) = memory + relocations[index].r_addend;
    }
    for (const Elf64_Phdr *it = segments; it < end; it++)
        if (it->p_type == PT_LOAD && !(it->p_flags & PF_W))
            mprotect(memory + it->p_vaddr, it->p_memsz, PROT_READ | (it->p_flags & PF_X ? PROT_EXEC : 0));
    enclaves[made] = (struct enclave){memory, (void *)(memory + header->e_entry), NULL};
    *id = FIRST_ID + made++;
    return SGX_SUCCESS;
}

static sgx_status_t load_file(const char *path, sgx_enclave_id_t *id) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return SGX_ERROR_ENCLAVE_FILE_ACCESS;
    size_t size = (size_t)lseek(file, 0, SEEK_END);
    uint8_t *image = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    sgx_status_t status = load(image, id);
    munmap(image, size);
    close(file);
    return status;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

sgx_status_t sgx_create_enclave(const char *path, const int debug, sgx_launch_token_t *token, int *updated,
                                sgx_enclave_id_t *id, sgx_misc_attribute_t *misc) {
    return load_file(path, id);
}

sgx_status_t sgx_create_enclave_ex(const char *path, const int debug, sgx_launch_token_t *token, int *updated,
                                   sgx_enclave_id_t *id, sgx_misc_attribute_t *misc, const uint32_t features,
                                   const void *details[32]) {
    return features == SGX_CREATE_ENCLAVE_EX_KSS && details[2] ? load_file(path, id) : SGX_ERROR_INVALID_PARAMETER;
}

sgx_status_t sgx_create_enclave_from_buffer_ex(uint8_t *buffer, size_t size, const int debug, sgx_enclave_id_t *id,
                                               sgx_misc_attribute_t *misc, const uint32_t features, const void *details[32]) {
    return features == SGX_CREATE_ENCLAVE_EX_KSS && details[2] ? load(buffer, id) : SGX_ERROR_INVALID_PARAMETER;
}

sgx_status_t sgx_create_encrypted_enclave(const char *path, const int debug, sgx_launch_token_t *token, int *updated,
                                          sgx_enclave_id_t *id, sgx_misc_attribute_t *misc, uint8_t *key) {
    return *key == 'k' ? load_file(path, id) : SGX_ERROR_INVALID_PARAMETER;
}

sgx_status_t sgx_destroy_enclave(const sgx_enclave_id_t id) {
    munmap(enclaves[id - FIRST_ID].memory, ENCLAVE_SIZE);
    enclaves[id - FIRST_ID].memory = NULL;
    return SGX_SUCCESS;
}

__attribute__((constructor)) static void start(void) {
    for (size_t index = 0; index < EVENTS; index++) sem_init(&events[index], 0, 0);
    is_hardware = getenv("STAND_IN_HARDWARE");
    /* Which of them an ENCLU raises depends on whether the CPU has SGX. */
    struct sigaction action = {.sa_sigaction = skip_enclu, .sa_flags = SA_SIGINFO};
    if (is_hardware && (sigaction(SIGILL, &action, NULL) || sigaction(SIGSEGV, &action, NULL))) abort();
}
