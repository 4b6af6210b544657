/* SPDX-License-Identifier: MIT
 *
 * A QEMU plugin that logs every block that a guest runs. One build serves every version of the API. */
#define _GNU_SOURCE
#include "blocks.h"
#include "instructions.h"
#include "log.h"
#include "qemu.h"
#include "stores.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))

enum { LONGEST_BLOCK = 512, LONGEST_INSTRUCTION = 16, STORE_BIT = 1 << 9 };
/* How many words a CPU holds back. CPUs that run side by side hold few, so that a task leaves one in
 * the log before it arrives on another. */
enum { USUAL_BATCH = 512, PARALLEL_BATCH = 16 };

/* The recorder finds this number in the file, and puts in its place the version that QEMU takes. */
EXPORTED int qemu_plugin_version = 0x7c0e61a5;

/* Counts the instructions that follow the first one able to cut a block short, which shows if one did. */
struct meter {
    uint64_t count, expected, data;
    uint32_t *word;
};

static struct cpu {
    struct meter *meter;
    void *stack_register;
    struct array *value;
    uint64_t stack, asleep_ns;
    bool has_looked;
} cpus[MOST_CPUS];
static struct meter only_meter;
static void *board;
static run_fn *run;
static unsigned batch, present;
static uint32_t options;
static bool is_system, has_meters;
static char target[16], marker;

static uintptr_t subject(uintptr_t first, uintptr_t second) { return second == (uintptr_t)&marker ? first : second; }

static unsigned cpu_of(uintptr_t first, uintptr_t second) { return (unsigned)subject(first, second) % MOST_CPUS; }

/* How many instructions of the last block have run. */
static uint32_t ran(const struct meter *meter) { return (uint16_t)(meter->data >> 32) - (uint32_t)(meter->expected - meter->count); }

static inline void settle(struct meter *meter) {
    if (RARELY(meter->count != meter->expected)) {
        if (meter->word) *meter->word |= ran(meter) << ID_BITS;
        meter->expected = meter->count;
    }
}

static void flush(unsigned cpu) {
    if (cpus[cpu].meter) cpus[cpu].meter->word = NULL;
    publish(cpu);
}

static void put_words(unsigned cpu, const uint32_t *words, uint32_t count) {
    struct stage *stage = &shared->stages[cpu];
    if (stage->used + count > STAGE_WORDS) flush(cpu);
    memcpy(stage->words + stage->used, words, count * sizeof *words);
    STORE(stage->used, stage->used + count);
}

static void put(unsigned cpu, enum step kind, uint32_t number, uint64_t value) {
    put_words(cpu, (uint32_t[]){tagged(kind, number), (uint32_t)value, (uint32_t)(value >> 32)}, kind == END ? 1 : 3);
}

/* `data` is the block's id, then 16 bits each for its instructions and for those that are metered. */
static inline void stage_block(struct stage *stage, struct meter *meter, uintptr_t data) {
    uint32_t used = stage->used;
    stage->words[used] = (uint32_t)data;
    STORE(stage->used, used + 1);
    if (meter) {
        meter->word = &stage->words[used];
        meter->data = data;
        meter->expected += data >> 48;
    }
}

static inline void put_block(unsigned cpu, struct meter *meter, uintptr_t data) {
    if (RARELY(shared->stages[cpu].used >= batch)) publish(cpu);
    stage_block(&shared->stages[cpu], meter, data);
}

static void run_unmetered(unsigned cpu, void *data) { put_block(cpu % MOST_CPUS, NULL, (uintptr_t)data); }

static __attribute__((noinline)) void run_metered(unsigned cpu, void *data) {
    cpu %= MOST_CPUS;
    settle(cpus[cpu].meter);
    put_block(cpu, cpus[cpu].meter, (uintptr_t)data);
}

/* The usual case, of one CPU. It calls nothing that returns, and so saves no registers. */
static void run_alone(unsigned cpu, void *data) {
    struct meter *meter = cpus[0].meter;
    struct stage *stage = shared->stages;
    if (RARELY(meter->count != meter->expected || stage->used >= batch))
        run_metered(cpu, data);
    else
        stage_block(stage, meter, (uintptr_t)data);
}

/* From QEMU 10, code that CPUs share in one thread has the number of the CPU that it was translated for. */
static unsigned cpu_in_turn(unsigned told) {
    static void *const *running, *known;
    if (!qemu_plugin_scoreboard_new) return told % MOST_CPUS;
    running = running ?: dlsym(RTLD_DEFAULT, "current_cpu");
    if (*running == known) return present;
    known = *running;
    unsigned cpu = 0;
    while (cpu + 1 < shared->cpus_seen && qemu_get_cpu((int)cpu) != known) cpu++;
    return cpu;
}

/* There its inline additions also go to a wild address, so the one meter is counted by a call. */
static void add_in_turn(unsigned cpu, void *amount) {
    (void)cpu;
    only_meter.count += (uintptr_t)amount;
}

static void run_in_turn(unsigned told, void *data) {
    unsigned cpu = cpu_in_turn(told);
    settle(&only_meter);
    if (RARELY(cpu != present)) flush(present);
    put_block(present = cpu, &only_meter, (uintptr_t)data);
}

/* The CPU that has just run a block. */
static unsigned actual(unsigned told) { return run == run_in_turn ? present : told % MOST_CPUS; }

static void find_stack_register(struct cpu *cpu) {
    struct array *all = qemu_plugin_get_registers();
    cpu->has_looked = true;
    cpu->value = g_byte_array_new();
    for (unsigned index = 0; index < all->length; index++) {
        /* Each starts with its handle and its name. */
        void **it = (void **)((char *)all->items + (size_t)index * g_array_get_element_size(all));
        if (!strcmp(it[1], "sp") || !strcmp(it[1], "rsp") || !strcmp(it[1], "esp")) cpu->stack_register = it[0];
    }
}

static void run_with_stack(unsigned number, void *data) {
    run(number, data);
    struct cpu *cpu = &cpus[actual(number)];
    if (RARELY(!cpu->has_looked)) find_stack_register(cpu);
    if (!cpu->stack_register) return;
    uint64_t stack = 0;
    g_byte_array_set_size(cpu->value, 0);
    qemu_plugin_read_register(cpu->stack_register, cpu->value);
    memcpy(&stack, cpu->value->items, cpu->value->length < sizeof stack ? cpu->value->length : sizeof stack);
    if (stack != cpu->stack) put(actual(number), STACK, 0, cpu->stack = stack);
}

/* `data` is the block's id, and above that the instruction's index. */
static void on_access(unsigned told, uint32_t details, uint64_t address, void *data) {
    unsigned cpu = actual(told);
    const struct meter *meter = cpus[cpu].meter;
    uint32_t index = (uint32_t)((uintptr_t)data >> 32);
    /* QEMU redoes an access to a device as a block of its own, with no call as that starts. */
    if (RARELY(meter && (uint32_t)meter->data != (uint32_t)(uintptr_t)data)) index = (ran(meter) - 1) % LONGEST_BLOCK;
    put(cpu, ACCESS, index | (qemu_plugin_mem_is_store(details) ? STORE_BIT : 0), address);
}

static void on_kernel_store(unsigned cpu, uint32_t details, uint64_t address, void *unused) {
    (void)unused;
    uint32_t size = 1u << qemu_plugin_mem_size_shift(details);
    uint64_t value;
    if (!qemu_plugin_mem_is_store(details) || size > sizeof value || !stored_value(details, address, size, &value)) return;
    uint32_t words[] = {tagged(STORED, size), (uint32_t)address, (uint32_t)(address >> 32), (uint32_t)value, (uint32_t)(value >> 32)};
    put_words(actual(cpu), words, sizeof words / sizeof *words);
}

/* Adds to the meter once for each stretch that runs whole. Gives how many instructions are metered. */
static size_t add_meter(void *block, const bool *may_cut, size_t count) {
    size_t end = count;
    for (size_t start = count - 1; start > 0; start--) {
        if (!may_cut[start - 1]) continue;
        void *instruction = qemu_plugin_tb_get_insn(block, start);
        if (board)
            qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(instruction, INLINE_ADD, (struct score){board, 0}, end - start);
        else if (qemu_plugin_scoreboard_new)
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, add_in_turn, NO_REGISTERS, (void *)(end - start));
        else
            qemu_plugin_register_vcpu_insn_exec_inline(instruction, INLINE_ADD, &only_meter.count, end - start);
        end = start;
    }
    return count - end;
}

static void on_translation(uintptr_t first, uintptr_t second) {
    void *block = (void *)subject(first, second);
    size_t count = qemu_plugin_tb_n_insns(block), size = 0, restored_until = 0;
    if (!count || count > LONGEST_BLOCK || LOAD(shared->is_over)) return;
    uint8_t bytes[LONGEST_BLOCK * LONGEST_INSTRUCTION];
    bool may_cut[LONGEST_BLOCK];
    void *head = qemu_plugin_tb_get_insn(block, 0);
    unsigned moves = 0;
    bool is_thumb = false;
    for (size_t index = 0; index < count && !strcmp(target, "arm"); index++)
        is_thumb |= qemu_plugin_insn_size(qemu_plugin_tb_get_insn(block, index)) == 2;
    for (size_t index = 0; index < count; index++) {
        void *instruction = qemu_plugin_tb_get_insn(block, index);
        size_t length = qemu_plugin_insn_size(instruction);
        may_cut[index] = true;
        if (!length || length > LONGEST_INSTRUCTION) continue;
        /* QEMU 7 adds to an instruction any bytes of the next that it has looked at. */
        uint64_t offset = qemu_plugin_insn_vaddr(instruction) - qemu_plugin_insn_vaddr(head);
        if (offset < size) size = offset;
        const void *data = qemu_plugin_insn_data(instruction, bytes + size, length);
        if (qemu_plugin_version < 3) memcpy(bytes + size, data, length);
        if (is_system && restores_task(target, bytes + size, length)) restored_until = index + 1;
        moves |= moves_stack_pointer(target, bytes + size, length);
        may_cut[index] = may_cut_block(target, is_thumb, bytes + size, length);
        if (is_kernel_code(qemu_plugin_insn_vaddr(instruction)) && !stores_to_stack(target, bytes + size, length))
            qemu_plugin_register_vcpu_mem_cb(instruction, on_kernel_store, NO_REGISTERS, STORES, NULL);
        size += length;
    }
    uint64_t id = block_id(is_system, qemu_plugin_insn_vaddr(head), (uintptr_t)qemu_plugin_insn_haddr(head), bytes, (uint32_t)size, count);
    size_t accessing = options & ACCESSES || (is_system && moves == (SAVES | LOADS)) ? count : restored_until;
    size_t metered = has_meters ? add_meter(block, may_cut, count) : 0;
    bool reads_stack = options & STACK_POINTER && qemu_plugin_get_registers && g_array_get_element_size;
    qemu_plugin_register_vcpu_tb_exec_cb(block, reads_stack ? run_with_stack : run, reads_stack ? READS_REGISTERS : NO_REGISTERS, (void *)(metered << 48 | count << 32 | id));
    for (size_t index = 0; index < accessing; index++)
        qemu_plugin_register_vcpu_mem_cb(qemu_plugin_tb_get_insn(block, index), on_access, NO_REGISTERS, LOADS_AND_STORES, (void *)(index << 32 | id));
}

static void on_new_cpu(uintptr_t first, uintptr_t second) {
    unsigned cpu = (unsigned)subject(first, second);
    if (cpu >= MOST_CPUS) stop(TOO_MANY_CPUS);
    lock();
    if (cpu < MOST_CPUS && cpu >= shared->cpus_seen) STORE(shared->cpus_seen, cpu + 1);
    /* The board moves when it grows. */
    for (unsigned index = 0; has_meters && index < shared->cpus_seen; index++)
        cpus[index].meter = board ? qemu_plugin_scoreboard_find(board, index) : &only_meter;
    unlock();
}

static void on_thread_end(uintptr_t first, uintptr_t second) {
    unsigned cpu = cpu_of(first, second);
    put(cpu, END, 0, 0);
    flush(cpu);
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void on_sleep(uintptr_t first, uintptr_t second) {
    unsigned cpu = cpu_of(first, second);
    if (cpus[cpu].meter) settle(cpus[cpu].meter);
    flush(cpu);
    cpus[cpu].asleep_ns = now_ns();
}

static void on_waking(uintptr_t first, uintptr_t second) {
    unsigned cpu = cpu_of(first, second);
    if (cpus[cpu].asleep_ns) put(cpu, SLEPT, 0, now_ns() - cpus[cpu].asleep_ns);
}

static void after_system_call(uintptr_t first, uintptr_t second) {
    (void)first, (void)second;
    forget_mappings();
}

EXPORTED int qemu_plugin_install(uint64_t plugin, const struct qemu_info *info, int count, char **arguments) {
    if (count != 1 || strncmp(arguments[0], "log=", 4) || !open_log(arguments[0] + 4)) return 1;
    strncpy(target, info->target, sizeof target - 1);
    is_system = info->is_system;
    options = shared->options | (is_system && info->most_cpus == 1 ? ONE_THREAD : 0);
    batch = options & AT_ONCE ? 1 : is_system && !(options & ONE_THREAD) ? PARALLEL_BATCH : USUAL_BATCH;
    bool take_turns = is_system && options & ONE_THREAD && info->most_cpus > 1;
    /* API 1 has one counter for all CPUs, which is of no use if they run side by side. */
    board = is_system && !take_turns && qemu_plugin_scoreboard_new ? qemu_plugin_scoreboard_new(sizeof(struct meter)) : NULL;
    has_meters = board || (is_system && options & ONE_THREAD);
    run = !has_meters ? run_unmetered : info->most_cpus == 1 ? run_alone : take_turns ? run_in_turn : run_metered;
    if (take_turns && qemu_plugin_scoreboard_new && !(qemu_get_cpu && dlsym(RTLD_DEFAULT, "current_cpu"))) {
        fputs("coreglass: this QEMU does not say which CPU runs when they take turns; use -smp 1, or leave out -icount\n", stderr);
        return 1;
    }
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation, &marker);
    qemu_plugin_register_vcpu_init_cb(plugin, on_new_cpu, &marker);
    if (!is_system) {
        qemu_plugin_register_vcpu_exit_cb(plugin, on_thread_end, &marker);
        qemu_plugin_register_vcpu_syscall_ret_cb(plugin, after_system_call, &marker);
    } else if (options & HOST_SLEEP) {
        qemu_plugin_register_vcpu_idle_cb(plugin, on_sleep, &marker);
        qemu_plugin_register_vcpu_resume_cb(plugin, on_waking, &marker);
    }
    STORE(shared->is_loaded, has_meters ? 2 : 1);
    return 0;
}
