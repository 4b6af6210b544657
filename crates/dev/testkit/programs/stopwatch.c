/* stopwatch FILE COMMAND...: writes the command's wall, user and system seconds and peak KiB. */
#include "spin.h"
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static double seconds(struct timeval time) {
    return (double)time.tv_sec + (double)time.tv_usec / 1e6;
}

int main(int argc, char **argv) {
    double start_ms = clock_ms(CLOCK_MONOTONIC);
    struct rusage usage;
    int status;
    if (argc < 3)
        return 2;
    if (fork() == 0) {
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    wait3(&status, 0, &usage);
    double wall = (clock_ms(CLOCK_MONOTONIC) - start_ms) / 1e3;
    FILE *out = fopen(argv[1], "w");
    if (!out)
        return 2;
    fprintf(out, "%f %f %f %ld\n", wall, seconds(usage.ru_utime), seconds(usage.ru_stime),
            usage.ru_maxrss);
    return fclose(out) != 0 || status != 0;
}
