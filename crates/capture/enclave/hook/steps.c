/* A thread's stream of steps. It never waits: what finds no room is counted as lost. */
#include "hook.h"

#include <errno.h>
#include <sched.h>

/* Room for a few steps, so that those of one moment are never parted. */
enum { ROOM = 128, KIND_BITS = 4, CALLS_BETWEEN_RETRIES = 256 };

static inline void put(enum step kind, uint64_t value, uint64_t time_ns) {
    uint64_t delta = time_ns > own.time_ns ? time_ns - own.time_ns : 0;
    uint8_t *out = put_number(own.chunk->bytes + own.used, value << KIND_BITS | kind);
    own.used = (uint32_t)(put_number(out, delta) - own.chunk->bytes);
    own.time_ns += delta;
}

static inline void publish(void) { STORE(own.chunk->used, own.used); }

static bool change_chunk(void) {
    if (!LOAD(header) || (own.until_retry && --own.until_retry)) return false;
    int error = errno;
    if (!own.stream) introduce_thread();
    give_chunk(own.chunk);
    own.chunk = take_chunk(own.stream);
    errno = error;
    if (!own.chunk) {
        own.until_retry = CALLS_BETWEEN_RETRIES;
        own.has_gap = true;
        own.losses++;
        return false;
    }
    /* Each chunk stands alone. */
    uint64_t time_ns = own.time_ns;
    own.used = own.enclave = 0;
    own.time_ns = 0;
    own.cpu = -1;
    put(own.has_gap ? BREAK : SELECT, 0, time_ns);
    own.has_gap = false;
    publish();
    return true;
}

static inline bool make_room(void) {
    return (own.chunk && own.used + ROOM <= sizeof own.chunk->bytes) || change_chunk();
}

/* False in a signal handler that has interrupted the thread's logging. */
static inline bool begin(void) {
    if (RARELY(own.is_busy)) return false;
    own.is_busy = true;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return true;
}

static inline void end(void) {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    own.is_busy = false;
}

static inline bool catch_up(void) {
    if (RARELY(own.has_rings)) log_thread_rings();
    return make_room();
}

static void count_loss(void) {
    if (header) ADD(header->dropped, 1);
}

void put_step(enum step kind, uint64_t value, uint64_t time_ns) {
    if (!make_room()) return;
    put(kind, value, time_ns);
    publish();
}

/* Gives a token for the call's end, or 0. */
uint64_t log_call(enum step kind, uint32_t enclave, uint32_t index) {
    uint64_t token = 0;
    if (begin()) {
        if (catch_up()) {
            int cpu = sched_getcpu();
            if (RARELY(cpu != own.cpu && cpu >= 0)) put(CPU, (uint64_t)(own.cpu = cpu), 0);
            if (RARELY(enclave != own.enclave)) put(SELECT, own.enclave = enclave, 0);
            put(kind, index, now_ns());
            publish();
            token = (uint64_t)own.losses + 1;
        }
        end();
    }
    if (RARELY(!token)) count_loss();
    return token;
}

void log_return(uint64_t token, uint32_t status) {
    uint64_t time_ns = now_ns();
    if (RARELY(!token) || !begin()) return;
    if (catch_up() && token == (uint64_t)own.losses + 1) {
        put(RETURN, status, time_ns);
        publish();
    } else {
        count_loss();
    }
    end();
}

/* Gives the step's time, which no other step of the thread has. WOKEN also says how long ago the
 * wake was, from `since_ns`. */
uint64_t log_step(enum step kind, uint64_t value, uint64_t since_ns) {
    uint64_t time_ns = now_ns();
    if (!begin()) return time_ns;
    if (catch_up()) {
        time_ns = time_ns > own.time_ns ? time_ns : own.time_ns + 1;
        put(kind, value, time_ns);
        if (kind == WOKEN) {
            uint8_t *out = put_number(own.chunk->bytes + own.used, time_ns > since_ns ? time_ns - since_ns : 0);
            own.used = (uint32_t)(out - own.chunk->bytes);
        }
        publish();
    }
    end();
    return time_ns;
}
