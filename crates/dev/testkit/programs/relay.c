// The least that a tracer can do for a signal: at its one stop, it passes the signal on at once.
// usage: relay COMMAND...
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    pid_t child = count > 1 ? fork() : -1;
    if (child == 0 && ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execv(words[1], words + 1);
    if (child <= 0) return 127;
    for (;;) {
        int status;
        // It spins, as to sleep would cost another wake-up.
        pid_t found = waitpid(child, &status, WNOHANG);
        if (found == 0) continue;
        if (found < 0 || !WIFSTOPPED(status)) return found < 0 || status != 0;
        ptrace(PTRACE_CONT, child, 0, (long)(WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status)));
    }
}
