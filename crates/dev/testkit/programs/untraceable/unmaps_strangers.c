// Unmaps every shared mapping that it finds.
#include "../behaviours/check.h"

int main(void) {
    char line[512], mode[8];
    unsigned long start, end, starts[8], ends[8];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (count < 8 && fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%lx-%lx %4s", &start, &end, mode) != 3 || mode[3] != 's') continue;
        starts[count] = start, ends[count++] = end;
    }
    fclose(maps);
    while (count-- > 0) CHECK(munmap((void *)starts[count], ends[count] - starts[count]) == 0);
    return ok();
}
