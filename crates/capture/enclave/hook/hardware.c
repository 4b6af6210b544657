/* Asynchronous exits and EPC paging, which only hardware has.
 *
 * The vDSO has one ENCLU for both entering and resuming. A breakpoint there samples the leaf, and each
 * ERESUME is an exit; the entries that EDMM adds are EENTERs, and so do not count. Paging is seen by
 * probes on the kernel's driver. A page is loaded by the thread that needs it, and evicted by any.
 */
#include "hook.h"

#include <cpuid.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/hw_breakpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ERESUME = 3, LONGEST_ENTRY = 256, SGX_LEAF = 0x12 };

struct probe {
    const char *name, *functions[2], *address;
    uint64_t id;
    bool is_ours;
};

/* A page's description starts with its address, and an EPC page's second word leads to that. The
 * outer function for loads runs again each time that the EPC has no room, so it is the second choice. */
static struct probe page_in = {"page_in", {"__sgx_encl_eldu", "sgx_encl_eldu"}, "+0($arg1)", 0, false},
                    page_out = {"page_out", {"sgx_encl_ewb", "__sgx_encl_ewb"}, "+0(+8($arg1))", 0, false};
static const char *tracefs;
static uintptr_t enclu;
static struct cpu {
    struct ring evictions;
    /* The driver tries a page up to three times in a row. */
    uint64_t last_page, last_ns;
} *cpus;
static long cpu_count;
static __thread __attribute__((tls_model("initial-exec"))) bool has_tried;

uint64_t epc_size(void) {
    unsigned a, b, c, d;
    uint64_t size = 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_SGX)) return 0;
    for (unsigned part = 2; part < 64 && __get_cpuid_count(SGX_LEAF, part, &a, &b, &c, &d) && (a & 15) == 1; part++)
        size += (uint64_t)(d & 0xfffff) << 32 | (c & 0xfffff000);
    return size;
}

static uintptr_t find_enclu(void) {
    static const char name[] = "__vdso_sgx_enter_enclave";
    void *vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD), *entry = dlsym(RTLD_DEFAULT, name);
    if (!entry && vdso) entry = dlsym(vdso, name);
    return entry ? (uintptr_t)memmem(entry, LONGEST_ENTRY, "\x0f\x01\xd7", 3) : 0;
}

static int open_exits(struct ring *ring) {
    struct perf_event_attr attributes = {.type = PERF_TYPE_BREAKPOINT, .bp_type = HW_BREAKPOINT_X, .bp_addr = enclu,
                                         .bp_len = sizeof(long), .sample_type = PERF_SAMPLE_REGS_USER,
                                         .sample_regs_user = 1, .exclude_kernel = 1, .exclude_hv = 1};
    return open_ring(ring, &attributes, 0, -1);
}

static int open_probe(struct ring *ring, const struct probe *probe, pid_t pid, int cpu) {
    struct perf_event_attr attributes = {.type = PERF_TYPE_TRACEPOINT, .config = probe->id, .sample_type = PERF_SAMPLE_RAW};
    return open_ring(ring, &attributes, pid, cpu);
}

/* After the time come a 32-bit size, the common fields, the probe's place, and then the address. */
static uintptr_t probed_address(const uint64_t *words) { return words[4] << 32 | words[3] >> 32; }

/* It appends, so that the machine's other probes stay. Gives 0 or an error. */
static int tell_tracefs(const char *command) {
    char path[64];
    snprintf(path, sizeof path, "%s/kprobe_events", tracefs);
    int descriptor = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    int error = descriptor < 0 || write(descriptor, command, strlen(command)) < 0 ? errno : 0;
    if (descriptor >= 0) close(descriptor);
    return error;
}

static bool read_id(struct probe *probe) {
    char path[128];
    snprintf(path, sizeof path, "%s/events/coreglass_sgx/%s/id", tracefs, probe->name);
    FILE *file = fopen(path, "re");
    bool is_read = file && fscanf(file, "%lu", &probe->id) == 1;
    if (file) fclose(file);
    return is_read;
}

/* Processes share the probes. The kernel lets only the last of them remove one. */
static bool define(struct probe *probe, char *cause) {
    for (size_t index = 0; index < COUNT(probe->functions) && !read_id(probe); index++) {
        char command[128];
        snprintf(command, sizeof command, "p:coreglass_sgx/%s %s address=%s:x64\n", probe->name, probe->functions[index], probe->address);
        tell_tracefs(command);
    }
    probe->is_ours = read_id(probe);
    if (!probe->is_ours) snprintf(cause, CAUSE_SIZE, "this kernel has no %s that a probe can be put on", probe->functions[0]);
    return probe->is_ours;
}

static void start_probes(char *cause) {
    tracefs = access("/sys/kernel/tracing/kprobe_events", F_OK) ? "/sys/kernel/debug/tracing" : "/sys/kernel/tracing";
    int error = tell_tracefs("");
    if (error) {
        snprintf(cause, CAUSE_SIZE, "it takes root, kprobes and a mounted tracefs (%s)", strerror(error));
        return;
    }
    cpu_count = sysconf(_SC_NPROCESSORS_CONF);
    if (!define(&page_in, cause) || !define(&page_out, cause)) return;
    struct cpu *all = calloc((size_t)cpu_count, sizeof *all);
    error = all ? 0 : ENOMEM;
    for (int cpu = 0; !error && cpu < cpu_count; cpu++) {
        error = open_probe(&all[cpu].evictions, &page_out, -1, cpu);
        /* The CPU is offline. */
        if (error == ENODEV) error = 0;
    }
    cpus = all;
    if (error) {
        snprintf(cause, CAUSE_SIZE, "the probes cannot be read (%s)", strerror(error));
        stop_probes();
    } else {
        start_watcher();
    }
}

void stop_probes(void) {
    note_evictions();
    for (long cpu = 0; cpus && cpu < cpu_count; cpu++) close_ring(&cpus[cpu].evictions);
    free(cpus);
    cpus = NULL;
    close_ring(&own.page_ins);
    if (page_in.is_ours) tell_tracefs("-:coreglass_sgx/page_in\n");
    if (page_out.is_ours) tell_tracefs("-:coreglass_sgx/page_out\n");
}

/* Starts what was asked for. A cause stays empty if that will be measured. */
void explain_hardware(enum mode mode, char *without_exits, char *without_paging) {
    if (mode != HARDWARE) {
        const char *cause = mode == SIMULATION ? "a simulated enclave has none" : "the enclave was not found in memory";
        strcpy(without_exits, cause);
        strcpy(without_paging, cause);
        return;
    }
    struct ring trial = {0};
    int error;
    if (!settings.count_exits)
        strcpy(without_exits, "it takes --aex, or CountAEX in .sgxperf");
    else if (!(enclu = find_enclu()))
        strcpy(without_exits, "this kernel's vDSO has no entry for enclaves, which came with Linux 5.11");
    else if (!own.exits.page && (error = open_exits(&trial)))
        snprintf(without_exits, CAUSE_SIZE, "no hardware breakpoint can be set (%s); see coreglass doctor", strerror(error));
    close_ring(&trial);
    if (*without_exits) enclu = 0;
    if (!settings.trace_paging)
        strcpy(without_paging, "it takes --paging, or TracePaging in .sgxperf");
    else if (!cpus)
        start_probes(without_paging);
}

void open_thread_rings(void) {
    if (has_tried) return;
    has_tried = true;
    int saved = errno, error = enclu ? open_exits(&own.exits) : 0;
    if (error) warn(EVENTS_MISSING, "a thread's AEX are missing, as it got no hardware breakpoint (%s)", strerror(error));
    error = LOAD(cpus) ? open_probe(&own.page_ins, &page_in, 0, -1) : 0;
    if (error) warn(EVENTS_MISSING, "a thread's page loads are missing (%s)", strerror(error));
    own.has_rings = own.exits.page || own.page_ins.page;
    follow_faults();
    errno = saved;
}

/* What the kernel has seen since the thread's last step belongs to the call that is open. */
void log_thread_rings(void) {
    bool lacks_exits = is_full(&own.exits), lacks_page_ins = is_full(&own.page_ins);
    uint64_t resume[WORDS], load[WORDS], exits = 0;
    for (;;) {
        bool has_resume = peek_sample(&own.exits, resume), has_load = peek_sample(&own.page_ins, load);
        if (has_load && (!has_resume || load[0] < resume[0])) {
            uintptr_t address = probed_address(load);
            const struct enclave *enclave = own.last && address - own.last->start < own.last->size ? own.last : enclave_at(address);
            /* Any other page is the driver's own. */
            if (enclave) put_step(PAGE_IN, (address - enclave->start) / PAGE, load[0]);
            pass_sample(&own.page_ins);
        } else if (has_resume) {
            if ((uint32_t)resume[2] == ERESUME && settings.trace_exits) put_step(EXIT, 0, resume[0]);
            exits += (uint32_t)resume[2] == ERESUME && !settings.trace_exits;
            pass_sample(&own.exits);
        } else {
            break;
        }
    }
    /* The entry came first, so all that found no room were exits. */
    if (lacks_exits) exits += missed_samples(&own.exits);
    if (exits) put_step(EXITS, exits, 0);
    if (lacks_page_ins) put_step(PAGE_INS, missed_samples(&own.page_ins), 0);
}

void close_thread_rings(void) {
    own.has_rings = false;
    close_ring(&own.exits);
    close_ring(&own.page_ins);
}

void note_evictions(void) {
    enum { RETRY_NS = 100000 };
    for (struct cpu *cpu = cpus; cpu && cpu < cpus + cpu_count; cpu++) {
        bool was_full = is_full(&cpu->evictions);
        for (uint64_t words[WORDS]; peek_sample(&cpu->evictions, words); pass_sample(&cpu->evictions)) {
            uintptr_t page = probed_address(words) / PAGE;
            const struct enclave *enclave = enclave_at(page * PAGE);
            if (enclave && (page != cpu->last_page || words[0] - cpu->last_ns > RETRY_NS))
                note(NOTE_EVICTION, NUMBERS(enclave->number, page - enclave->start / PAGE, words[0]), "", "", "");
            cpu->last_page = page;
            cpu->last_ns = words[0];
        }
        if (was_full) ADD(header->dropped, missed_samples(&cpu->evictions));
    }
}

void forget_hardware(void) {
    cpus = NULL;
    page_in.is_ours = page_out.is_ours = has_tried = false;
}
