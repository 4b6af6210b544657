/* The calls after which the log would be in the program's way, or its ids would mean nothing to the recorder. */
#pragma once
#include "state.h"

/* Locking all memory would count the pool against the user's limit. */
EXPORTED int mlockall(int flags) {
    struct rlimit limit;
    if (flags & MCL_CURRENT && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur / FAIR_SHARE < POOL_SIZE)
        make_way();
    return (int)syscall(SYS_mlockall, flags);
}

#ifndef __GLIBC__
typedef int __rlimit_resource_t;
#endif

/* The four functions that follow are one system call on a 64-bit machine. */
static int set_limit(pid_t pid, int resource, const void *limit, void *old) {
    int result = (int)syscall(SYS_prlimit64, pid, resource, limit, old);
    struct rlimit now;
    if (result == 0 && limit && resource == RLIMIT_AS && syscall(SYS_prlimit64, 0, resource, NULL, &now) == 0 &&
        now.rlim_cur / FAIR_SHARE < POOL_SIZE)
        make_way();
    return result;
}

EXPORTED int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit) {
    return set_limit(0, (int)resource, limit, NULL);
}

EXPORTED int prlimit(pid_t pid, __rlimit_resource_t resource, const struct rlimit *limit, struct rlimit *old) {
    return set_limit(pid, (int)resource, limit, old);
}

#ifdef __GLIBC__
EXPORTED int setrlimit64(__rlimit_resource_t resource, const struct rlimit64 *limit) {
    return set_limit(0, (int)resource, limit, NULL);
}

EXPORTED int prlimit64(pid_t pid, __rlimit_resource_t resource, const struct rlimit64 *limit, struct rlimit64 *old) {
    return set_limit(pid, (int)resource, limit, old);
}
#endif

/* Children that are made after these may be in another pid namespace. */
EXPORTED int unshare(int flags) {
    int result = (int)syscall(SYS_unshare, flags);
    if (result == 0 && flags & CLONE_NEWPID) children_share_ids = false;
    return result;
}

EXPORTED int setns(int descriptor, int kinds) {
    int result = (int)syscall(SYS_setns, descriptor, kinds);
    if (result == 0 && (kinds == 0 || kinds & CLONE_NEWPID)) children_share_ids = false;
    return result;
}
