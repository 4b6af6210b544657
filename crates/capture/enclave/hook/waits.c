/* Stands in for the ocalls by which an enclave's locks sleep and wake, and pairs them. A thread is
 * known to the enclave by a pointer. */
#include "hook.h"

enum { SLOT_BITS = 12, SLOTS_TRIED = 32 };

/* The latest wake of each thread. */
static struct wake {
    const void *waiter;
    uint64_t time_ns;
    uint32_t waker;
} wakes[1 << SLOT_BITS];

/* When all the slots tried are taken, the first is: enclaves that are gone leave theirs behind. */
static struct wake *slot_of(const void *waiter) {
    size_t first = (uintptr_t)waiter * 0x9e3779b97f4a7c15u >> (64 - SLOT_BITS);
    for (size_t step = 0; step < SLOTS_TRIED; step++) {
        struct wake *slot = &wakes[(first + step) % COUNT(wakes)];
        const void *owner = NULL;
        if (__atomic_compare_exchange_n(&slot->waiter, &owner, waiter, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED) || owner == waiter)
            return slot;
    }
    STORE(wakes[first].waiter, waiter);
    return &wakes[first];
}

static void before_wake(const void *waiter) {
    struct wake *slot = slot_of(waiter);
    STORE(slot->time_ns, log_step(WAKE, 0, 0));
    STORE(slot->waker, own.stream);
}

static int after_wait(const void *self, int status) {
    struct wake *slot = slot_of(self);
    uint32_t waker = __atomic_exchange_n(&slot->waker, 0, __ATOMIC_ACQUIRE);
    if (waker) log_step(WOKEN, waker, LOAD(slot->time_ns));
    return status;
}

/* The runtime's own forms of the last two may come back through the first two. */
static __thread __attribute__((tls_model("initial-exec"))) bool is_inside;

#define PASS_ON(call)                                                                              \
    ({                                                                                             \
        is_inside = true;                                                                          \
        int passed = next ? call : ERROR_UNEXPECTED;                                               \
        is_inside = false;                                                                         \
        passed;                                                                                    \
    })

EXPORTED int sgx_thread_wait_untrusted_event_ocall(const void *self) {
    __typeof__(&sgx_thread_wait_untrusted_event_ocall) next = NEXT(sgx_thread_wait_untrusted_event_ocall);
    if (is_inside && next) return next(self);
    log_step(WAIT, 0, 0);
    return after_wait(self, PASS_ON(next(self)));
}

EXPORTED int sgx_thread_set_untrusted_event_ocall(const void *waiter) {
    __typeof__(&sgx_thread_set_untrusted_event_ocall) next = NEXT(sgx_thread_set_untrusted_event_ocall);
    if (is_inside && next) return next(waiter);
    before_wake(waiter);
    return PASS_ON(next(waiter));
}

EXPORTED int sgx_thread_setwait_untrusted_events_ocall(const void *waiter, const void *self) {
    __typeof__(&sgx_thread_setwait_untrusted_events_ocall) next = NEXT(sgx_thread_setwait_untrusted_events_ocall);
    before_wake(waiter);
    log_step(WAIT, 0, 0);
    return after_wait(self, PASS_ON(next(waiter, self)));
}

EXPORTED int sgx_thread_set_multiple_untrusted_events_ocall(const void **waiters, size_t count) {
    __typeof__(&sgx_thread_set_multiple_untrusted_events_ocall) next = NEXT(sgx_thread_set_multiple_untrusted_events_ocall);
    for (size_t index = 0; waiters && index < count; index++) before_wake(waiters[index]);
    return PASS_ON(next(waiters, count));
}
