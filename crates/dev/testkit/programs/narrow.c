/* A 32-bit x86 program that needs no C library. */
static volatile unsigned sink;

__attribute__((noipa)) void leaf(void) {
    for (unsigned step = 0; step < 200000000; step++) sink += step;
}

__attribute__((noipa)) void middle(unsigned count) {
    volatile char buffer[300];
    buffer[count] = 1;
    leaf();
    sink += (unsigned)buffer[count];
}

__attribute__((noipa)) int main(void) {
    middle(sink % 8);
    return (int)(sink & 0);
}

#ifdef __i386__
__asm(".global _start\n_start: call main; mov %eax, %ebx; mov $1, %eax; int $0x80");
#endif
