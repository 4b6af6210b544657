// Single-steps a command with ptrace, and prints the address of each instruction that it runs.
// usage: stepper OUTPUT COMMAND...
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count < 3) return 2;
    pid_t child = fork();
    if (child == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execv(words[2], words + 2);
        return 127;
    }
    FILE *out = fopen(words[1], "w");
    if (!out) return 2;
    int status, signal = 0;
    unsigned long long before = 0;
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        struct user_regs_struct registers;
        ptrace(PTRACE_GETREGS, child, 0, &registers);
        // Entering a handler runs nothing, and a repeated string instruction stays where it is.
        if (before && !signal && registers.rip != before) fprintf(out, "%llx\n", before);
        signal = WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status);
        before = registers.rip;
        ptrace(PTRACE_SINGLESTEP, child, 0, signal);
    }
    if (!signal) fprintf(out, "%llx\n", before);
    return fclose(out) != 0;
}
