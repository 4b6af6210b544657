// Single-steps one call of a function, and writes the registers and the stack before each
// instruction. It prints the program's mappings.
// usage: moments OUTPUT ADDRESS PROGRAM
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STACK_BYTES = 2048 };

// Other signals than the trap are dropped.
static int run(enum __ptrace_request how, pid_t child, struct user_regs_struct *registers) {
    int status;
    do {
        ptrace(how, child, 0, 0);
        if (waitpid(child, &status, 0) != child || !WIFSTOPPED(status)) return 0;
    } while (WSTOPSIG(status) != SIGTRAP);
    return ptrace(PTRACE_GETREGS, child, 0, registers) == 0;
}

static void print_mappings(pid_t child) {
    char line[4096];
    snprintf(line, sizeof line, "/proc/%d/maps", child);
    FILE *maps = fopen(line, "r");
    if (!maps) return;
    while (fgets(line, sizeof line, maps)) fputs(line, stdout);
    fclose(maps);
}

int main(int count, char **words) {
    if (count != 4) return 2;
    pid_t child = fork();
    if (child == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execv(words[3], words + 3);
        return 127;
    }
    waitpid(child, 0, 0);
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_EXITKILL);
    unsigned long long start = strtoull(words[2], 0, 0);
    long code = ptrace(PTRACE_PEEKTEXT, child, start, 0);
    ptrace(PTRACE_POKETEXT, child, start, (code & ~0xffL) | 0xcc);
    struct user_regs_struct registers;
    if (!run(PTRACE_CONT, child, &registers)) return 1;
    ptrace(PTRACE_POKETEXT, child, start, code);
    registers.rip = start;
    ptrace(PTRACE_SETREGS, child, 0, &registers);
    print_mappings(child);

    FILE *out = fopen(words[1], "w");
    if (!out) return 2;
    for (unsigned long long top = registers.rsp; registers.rsp <= top;) {
        char stack[STACK_BYTES] = {0};
        struct iovec ours = {stack, sizeof stack}, theirs = {(void *)registers.rsp, sizeof stack};
        process_vm_readv(child, &ours, 1, &theirs, 1, 0);
        fwrite(&registers, sizeof registers, 1, out);
        fwrite(stack, sizeof stack, 1, out);
        if (!run(PTRACE_SINGLESTEP, child, &registers)) break;
    }
    return fclose(out) != 0;
}
