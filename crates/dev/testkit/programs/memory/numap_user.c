/* numap_user CASE: uses libnumap as numap's callers do, checks what it gets, and prints "ok". */
#define _GNU_SOURCE
#include "numap.h"

#include "../spin.h"
#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define SAYS(call, code, words) CHECK((call) == (code) && strstr(numap_error_message(code), words))

typedef struct numap_sampling_measure measure;

/* What programs that were built against numap's own header have compiled in. */
_Static_assert(offsetof(measure, tids) == 12 && offsetof(measure, metadata_pages_per_tid) == 112 &&
                   offsetof(measure, started) == 320 && offsetof(measure, handler) == 520 &&
                   sizeof(measure) == 536 && sizeof(struct numap_counting_measure) == 584,
               "the layout has changed");

enum { WORDS = 1 << 19 };
static uint64_t loaded[WORDS], stored[WORDS];

FRAME void load(double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        for (uint64_t round = 0, index = 0, sum = 0; round < 100000; round++) {
            index = (index * 5 + 4099) % WORDS;
            sum += loaded[index];
            __asm__ volatile("" : "+r"(sum));
        }
}

FRAME void store(double ms) {
    for (double until = cpu_ms() + ms; cpu_ms() < until;)
        for (uint64_t round = 0, index = 0; round < 100000; round++) {
            index = (index * 5 + 4099) % WORDS;
            __atomic_fetch_add(&stored[index], 1, __ATOMIC_RELAXED);
        }
}

struct tally {
    uint64_t samples, inside, lost, first_ns, last_ns;
};

/* Reads and frees a ring. A sample's words are FIRST, ADDR, WEIGHT and DATA_SRC. */
static void drain(struct perf_event_mmap_page *page, const uint64_t *array, struct tally *tally) {
    uint64_t head = page->data_head, tail = page->data_tail;
    rmb();
    while (tail < head) {
        union {
            struct perf_event_header header;
            uint64_t words[512];
        } record = {0};
        const uint64_t *data = (const uint64_t *)page + page->data_offset / 8;
        for (size_t word = 0; word == 0 || word < record.header.size / 8u; word++)
            record.words[word] = data[(tail / 8 + word) % (page->data_size / 8)];
        CHECK(record.header.size >= 8);
        tail += record.header.size;
        tally->lost += record.header.type == PERF_RECORD_LOST ? record.words[2] : 0;
        if (record.header.type != PERF_RECORD_SAMPLE)
            continue;
        union perf_mem_data_src source = {.val = record.words[4]};
        CHECK(record.header.size == 8 + sizeof(struct sample));
        CHECK(source.mem_op & (array == stored ? PERF_MEM_OP_STORE : PERF_MEM_OP_LOAD));
        tally->first_ns = tally->samples++ ? tally->first_ns : record.words[1];
        tally->last_ns = record.words[1];
        tally->inside += record.words[2] - (uintptr_t)array < sizeof loaded;
    }
    page->data_tail = tail;
}

static void prepare(measure *it, int pages) {
    memset(it, 0xa5, sizeof *it);
    CHECK(numap_sampling_init_measure(it, 1, 1000, pages) == 0);
    it->tids[0] = (pid_t)syscall(SYS_gettid);
}

static pthread_barrier_t barrier;

static void *worker(void *tid) {
    *(pid_t *)tid = (pid_t)syscall(SYS_gettid);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    load(150);
    return NULL;
}

static void threads(void) {
    measure it;
    pthread_t workers[2];
    CHECK(numap_sampling_init_measure(&it, 2, 1000, 1024) == 0);
    pthread_barrier_init(&barrier, NULL, 3);
    for (int index = 0; index < 2; index++)
        pthread_create(&workers[index], NULL, worker, &it.tids[index]);
    pthread_barrier_wait(&barrier);
    CHECK(numap_sampling_read_start(&it) == 0);
    pthread_barrier_wait(&barrier);
    for (int index = 0; index < 2; index++)
        pthread_join(workers[index], NULL);
    CHECK(numap_sampling_read_stop(&it) == 0 && numap_sampling_read_print(&it, 1) == 0);
    uint64_t total = 0;
    for (int index = 0; index < 2; index++) {
        struct tally tally = {0};
        drain(it.metadata_pages_per_tid[index], loaded, &tally);
        CHECK(tally.samples > 30 && tally.inside > tally.samples * 8 / 10);
        total += tally.samples;
    }
    CHECK(total == (uint64_t)it.total_samples && numap_sampling_end(&it) == 0);
}

static uint64_t raw_ns(void) { return (uint64_t)(clock_ms(CLOCK_MONOTONIC_RAW) * 1e6); }

/* Loads and stores at once and on one clock, with a pause; and one's end leaves the other alone. */
static void together(void) {
    uint64_t fields = PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR | PERF_SAMPLE_WEIGHT | PERF_SAMPLE_DATA_SRC;
    measure loads, stores;
    struct tally of_loads = {0}, of_stores = {0}, paused = {0};
    prepare(&loads, 1024);
    prepare(&stores, 1024);
    CHECK(numap_sampling_write_supported());
    uint64_t start_ns = raw_ns();
    CHECK(numap_sampling_read_start_generic(&loads, fields) == 0);
    CHECK(numap_sampling_write_start_generic(&stores, fields) == 0);
    load(100);
    CHECK(numap_sampling_read_stop(&loads) == 0);
    drain(loads.metadata_pages_per_tid[0], loaded, &of_loads);
    load(50);
    drain(loads.metadata_pages_per_tid[0], loaded, &paused);
    CHECK(of_loads.inside > 20 && paused.samples == 0 && numap_sampling_resume(&loads) == 0);
    load(100);
    CHECK(numap_sampling_read_stop(&loads) == 0);
    drain(loads.metadata_pages_per_tid[0], loaded, &paused);
    CHECK(paused.inside > 20 && numap_sampling_end(&loads) == 0);
    store(100);
    CHECK(numap_sampling_write_stop(&stores) == 0);
    drain(stores.metadata_pages_per_tid[0], stored, &of_stores);
    CHECK(of_stores.inside > 20 && start_ns < of_loads.first_ns);
    CHECK(paused.last_ns < of_stores.last_ns && of_stores.last_ns < raw_ns());
    CHECK(numap_sampling_end(&stores) == 0);
}

static struct tally handled;
static int calls;

static void handler(measure *it, int descriptor) {
    CHECK(descriptor == it->fd_per_tid[0]);
    drain(it->metadata_pages_per_tid[0], loaded, &handled);
    uint64_t due = 10 * (uint64_t)__atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
    CHECK(handled.samples == due || (!it->started && handled.samples > due - 10));
}

/* The ring of one page wraps round several times. */
static void refresh(void) {
    measure it;
    prepare(&it, 1);
    CHECK(numap_sampling_set_measure_handler(&it, handler, 10) == 0 && numap_sampling_read_start(&it) == 0);
    while (__atomic_load_n(&calls, __ATOMIC_RELAXED) < 40)
        load(10);
    int rest = strcmp(numap_sampling_method(), "timer") == 0 ? 9 : 0;
    CHECK(numap_sampling_read_stop(&it) == 0 && calls == (it.total_samples + rest) / 10);
    CHECK(handled.inside > handled.samples * 8 / 10 && numap_sampling_end(&it) == 0);
    struct sigaction action;
    CHECK(sigaction(SIGIO, NULL, &action) == 0 && action.sa_handler == SIG_DFL);
}

static void end_from_handler(measure *it, int descriptor) {
    CHECK(descriptor > 2 && numap_sampling_read_stop(it) == 0 && numap_sampling_end(it) == 0);
    __atomic_add_fetch(&calls, 1, __ATOMIC_RELEASE);
}

static void reentry(void) {
    measure it;
    prepare(&it, 1);
    CHECK(numap_sampling_set_measure_handler(&it, end_from_handler, 1) == 0);
    CHECK(numap_sampling_read_start(&it) == 0);
    while (__atomic_load_n(&calls, __ATOMIC_ACQUIRE) == 0)
        load(10);
    load(50);
    CHECK(calls == 1);
}

/* A full ring keeps its oldest samples, and tells of the rest once printing has made room. */
static void overflow(void) {
    measure it;
    struct tally tally = {0};
    prepare(&it, 1);
    CHECK(numap_sampling_read_start(&it) == 0);
    load(300);
    CHECK(numap_sampling_read_stop(&it) == 0 && it.total_samples <= 4096 / 40);
    CHECK(numap_sampling_print(&it, 0) == 0 && numap_sampling_resume(&it) == 0);
    load(20);
    CHECK(numap_sampling_read_stop(&it) == 0);
    drain(it.metadata_pages_per_tid[0], loaded, &tally);
    CHECK(tally.lost > 0 && tally.samples > 0);
}

static void forks(void) {
    measure it;
    int status;
    prepare(&it, 1024);
    CHECK(numap_sampling_read_start(&it) == 0);
    if (fork() == 0) {
        CHECK(numap_sampling_read_stop(&it) == 0 && numap_sampling_end(&it) == 0);
        refresh();
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    load(100);
    CHECK(numap_sampling_read_stop(&it) == 0 && it.total_samples > 20);
}

static void errors(void) {
    measure it;
    SAYS(numap_sampling_init_measure(NULL, 1, 1000, 1), ERROR_PERF_EVENT_OPEN, "NULL");
    SAYS(numap_sampling_init_measure(&it, 25, 1000, 1), ERROR_PERF_EVENT_OPEN, "1 to 24");
    SAYS(numap_sampling_read_start(&it), ERROR_PERF_EVENT_OPEN, "1 to 24");
    SAYS(numap_sampling_init_measure(&it, 1, 1000, 3), ERROR_PERF_EVENT_OPEN, "power of two");
    SAYS(numap_sampling_init_measure(&it, 1, 0, 1), ERROR_PERF_EVENT_OPEN, "sampling_rate");
    prepare(&it, 1);
    SAYS(numap_sampling_set_measure_handler(&it, handler, 0), ERROR_PERF_EVENT_OPEN, "nb_refresh");
    SAYS(numap_sampling_read_stop(&it), ERROR_NUMAP_STOP_BEFORE_START, "stop called before start");
    SAYS(numap_sampling_resume(&it), ERROR_NUMAP_STOP_BEFORE_START, "resume called");
    SAYS(numap_sampling_print(&it, 0), ERROR_NUMAP_STOP_BEFORE_START, "print called");
    SAYS(numap_sampling_read_start_generic(&it, PERF_SAMPLE_RAW), ERROR_PERF_EVENT_OPEN, "0x400");
    it.tids[0] = 1 << 30;
    CHECK(numap_sampling_read_start(&it) == ERROR_PERF_EVENT_OPEN && errno == ESRCH);
    it.tids[0] = 0;
    CHECK(numap_sampling_read_start(&it) == 0);
    SAYS(numap_sampling_write_start(&it), ERROR_NUMAP_ALREADY_STARTED, "start called again");
    CHECK(numap_sampling_end(&it) == 0 && numap_sampling_end(&it) == 0);
    CHECK(strstr(numap_error_message(1234), "unknown"));
}

static int is_named(char *name, const char *expected) {
    int is_same = strcmp(name, expected) == 0;
    free(name);
    return is_same;
}

static void levels(void) {
    union perf_mem_data_src old = {.val = PERF_MEM_S(OP, LOAD) | PERF_MEM_S(LVL, HIT) | PERF_MEM_S(LVL, L2)};
    CHECK(is_served_by_local_cache2(old) && is_served_by_local_cache(old) && !is_served_by_local_cache1(old));
    CHECK(is_named(get_data_src_level(old), "L2_Hit") && is_named(get_data_src_opcode(old), "Load"));
    /* Since Skylake these have none of the old bits. */
    uint64_t remote = PERF_MEM_S(LVL, HIT) | PERF_MEM_S(REMOTE, REMOTE);
    union perf_mem_data_src ram = {.val = remote | PERF_MEM_S(LVLNUM, RAM)};
    union perf_mem_data_src cache = {.val = remote | PERF_MEM_S(LVLNUM, ANY_CACHE)};
    CHECK(is_served_by_remote_memory(ram) && !is_served_by_local_memory(ram));
    CHECK(is_served_by_remote_cache_or_local_memory(cache) && !is_served_by_local_NA_miss(cache));
    CHECK(is_named(get_data_src_level(ram), "Remote_RAM_1_hop_Hit") && is_named(concat("a", "b"), "ab"));
}

/* It prints the counts, or why there are none. */
static void counting(void) {
    struct numap_counting_measure it;
    CHECK(numap_counting_init_measure(&it) == 0 && it.nb_nodes >= 1);
    CHECK(numap_counting_stop(&it) == ERROR_NUMAP_STOP_BEFORE_START);
    int error = numap_counting_start(&it);
    if (error) {
        puts(numap_error_message(error));
        return;
    }
    sleep_ms(100);
    CHECK(numap_counting_start(&it) == ERROR_NUMAP_ALREADY_STARTED && numap_counting_stop(&it) == 0);
    for (int node = 0; node < it.nb_nodes; node++)
        if (it.is_valid[node])
            printf("%d %lld %lld\n", node, it.reads_count[node], it.writes_count[node]);
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && numap_init() == 0);
    memset(loaded, 1, sizeof loaded);
    memset(stored, 1, sizeof stored);
#define CASE(name)                                                                                 \
    if (strcmp(argv[1], #name) == 0)                                                               \
    return name(), puts("ok"), 0
    CASE(threads);
    CASE(together);
    CASE(refresh);
    CASE(reentry);
    CASE(overflow);
    CASE(forks);
    CASE(errors);
    CASE(levels);
    CASE(counting);
    return 2;
}
