/* Runs a script (script.h) against ./enclave, through bridges like those of Intel's generator. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sgx_edger8r.h>
#include <sgx_urts.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "script.h"

int sgx_thread_wait_untrusted_event_ocall(const void *self);
int sgx_thread_set_untrusted_event_ocall(const void *waiter);
__attribute__((weak)) void ws_init(uint64_t id, void *start, size_t size);

static sgx_enclave_id_t ids[16];
static unsigned long made, selected;
static pthread_t threads[16];
static int started, named;
static action_fn act;

#define BRIDGE(name, work)                                                                         \
    __attribute__((noipa)) static sgx_status_t app_##name(const void *arguments) {                 \
        work;                                                                                      \
        return SGX_SUCCESS;                                                                        \
    }

BRIDGE(ocall_x, run_script(arguments, act))
BRIDGE(ocall_y, run_script(arguments, act))
BRIDGE(ocall_z, run_script(arguments, act))
BRIDGE(sgx_thread_wait_untrusted_event_ocall, sgx_thread_wait_untrusted_event_ocall(arguments))
BRIDGE(sgx_thread_set_untrusted_event_ocall, sgx_thread_set_untrusted_event_ocall(arguments))

static const struct {
    size_t count;
    sgx_status_t (*functions[5])(const void *);
} ocall_table_app = {5,
                     {app_ocall_x, app_ocall_y, app_ocall_z, app_sgx_thread_wait_untrusted_event_ocall,
                      app_sgx_thread_set_untrusted_event_ocall}};

static void check(int status) {
    if (!status) return;
    fprintf(stderr, "app: status %#x\n", status);
    exit(1);
}

static sgx_status_t create(unsigned long way, sgx_enclave_id_t *id) {
    static uint8_t image[1 << 20];
    const void *details[32] = {[2] = "details"};
    if (way == 0) return sgx_create_enclave("enclave", 1, NULL, NULL, id, NULL);
    if (way == 1) return sgx_create_enclave_ex("enclave", 1, NULL, NULL, id, NULL, SGX_CREATE_ENCLAVE_EX_KSS, details);
    if (way == 2) return sgx_create_encrypted_enclave("enclave", 1, NULL, NULL, id, NULL, (uint8_t[]){'k'});
    FILE *file = fopen("enclave", "rb");
    check(!file);
    size_t size = fread(image, 1, sizeof image, file);
    fclose(file);
    return sgx_create_enclave_from_buffer_ex(image, size, 1, id, NULL, SGX_CREATE_ENCLAVE_EX_KSS, details);
}

static void *worker(void *script) {
    char name[32];
    snprintf(name, sizeof name, "worker-%d", __atomic_fetch_add(&named, 1, __ATOMIC_RELAXED));
    pthread_setname_np(pthread_self(), name);
    run_script(script, act);
    return NULL;
}

static uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void use_another_runtime(unsigned long pages) {
    char *guarded = mmap(NULL, ENCLAVE_SIZE + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *start = guarded + PAGE;
    check(mprotect(start, ENCLAVE_SIZE, PROT_READ | PROT_WRITE));
    madvise(start, ENCLAVE_SIZE, MADV_NOHUGEPAGE);
    if (ws_init) ws_init(77, start, ENCLAVE_SIZE);
    while (pages--) start[pages * PAGE] = 1;
}

static void run_child(const char *script) {
    int status;
    if (fork() == 0) {
        run_script(script, act);
        exit(0);
    }
    check(wait(&status) < 0 || status);
}

static void ignore(int number) { (void)number; }

static void act(char letter, unsigned long number, const char *body) {
    static const char ecalls[] = "abcpusi";
    const char *ecall = strchr(ecalls, letter);
    switch (letter) {
    case 'C': check((int)create(number, &ids[selected = made++])); break;
    case 'E': selected = number; break;
    case 'D': check((int)sgx_destroy_enclave(ids[selected])); break;
    case 'T': check(pthread_create(&threads[started++], NULL, worker, (void *)body)); break;
    case 'F': run_child(body); break;
    case 'W': use_another_runtime(number); break;
    case 'k': abort();
    case 'g': check(signal(SIGHUP, ignore) == SIG_ERR || raise(SIGHUP)); break;
    case 'r': check(puts("ready") < 0 || fflush(stdout) || getchar() == EOF); break;
    case 'J':
        while (started) check(pthread_join(threads[--started], NULL));
        break;
    case 'w':
        for (uint64_t end_ns = now_ns() + number * 1000; now_ns() < end_ns;) {}
        break;
    default:
        if (!ecall) abort();
        check((int)(letter == 's' ? sgx_ecall_switchless : sgx_ecall)(ids[selected], (int)(ecall - ecalls), &ocall_table_app, (void *)body));
    }
}

int main(int count, char **words) {
    check(count != 2);
    run_script(words[1], act);
    return 0;
}
