// The same as three.c, with the standard library's locks.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

#define KEPT __attribute__((noipa))

using Clock = std::chrono::steady_clock;
using Micros = std::chrono::microseconds;

std::mutex journal;
std::recursive_mutex cache;
std::shared_mutex routes;
static long hold_us, waited_ns[3];
static std::atomic<int> holders{3};

KEPT void flush() { std::lock_guard held(journal); std::this_thread::sleep_for(Micros(hold_us)); }

KEPT void evict() {
    std::lock_guard held(cache);
    for (auto end = Clock::now() + Micros(hold_us / 2); Clock::now() < end;) continue;
}

KEPT void reload() { std::lock_guard held(routes); std::this_thread::sleep_for(Micros(hold_us / 3)); }

template <template <typename> class Guard, typename Lock> static void timed(int index, Lock &lock) {
    auto start = Clock::now();
    Guard<Lock> held(lock);
    waited_ns[index] += (Clock::now() - start).count();
}

KEPT void append() { timed<std::lock_guard>(0, journal), holders.load(); }

KEPT void look_up() { timed<std::lock_guard>(1, cache), holders.load(); }

KEPT void route() { timed<std::shared_lock>(2, routes), holders.load(); }

int main(int, char **words) {
    hold_us = atol(words[1]);
    std::vector<std::thread> threads;
    for (auto job : {flush, evict, reload})
        threads.emplace_back([=] {
            for (long round = atol(words[2]); round > 0; round--) job(), std::this_thread::sleep_for(Micros(hold_us / 4));
            holders--;
        });
    for (auto job : {append, look_up, route})
        threads.emplace_back([=] {
            while (holders > 0) job(), std::this_thread::sleep_for(Micros(hold_us / 8 + rand() % (hold_us / 8)));
        });
    for (auto &thread : threads) thread.join();
    printf("append %ld\nlook_up %ld\nroute %ld\n", waited_ns[0], waited_ns[1], waited_ns[2]);
}
