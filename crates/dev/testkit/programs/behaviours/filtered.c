// filtered [COMMAND...]: has a seccomp filter like a systemd service's, under which no memory may be
// made executable. It runs any command, and otherwise checks what its filter does.
#include "check.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#define ON(call, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)

static volatile int traps;

static void on_trap(int signal, siginfo_t *details, void *context) {
    traps += signal == SIGSYS && details->si_call_addr == (void *)REGISTER(context, RIP);
    REGISTER(context, RAX) = 77;
}

int main(int count, char **words) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        ON(reboot, SECCOMP_RET_KILL_PROCESS),
        ON(getcpu, SECCOMP_RET_KILL_PROCESS),
        ON(getppid, SECCOMP_RET_TRAP),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 32),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    handle(SIGSYS, on_trap, 0);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    if (count > 1) return execv(words[1], words + 1);
    pid_t child = fork();
    CHECK(syscall(SYS_getppid) == 77 && traps == 1);
    CHECK(mprotect(map_page(PROT_READ), PAGE, PROT_EXEC) == -1 && errno == EPERM);
    if (child == 0) _exit(0);
    return status_of(child) || ok();
}
