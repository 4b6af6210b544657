/* Interprets a long list of operations under a timer, writes that list to a file, and prints what it came to.
   Each operation is mostly followed by the same one, and by another in the second half. They use every form
   of computed branch, and keep values in the registers and the flags that a translator would like to have. */
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

enum { LENGTH = 3000000, KINDS = 5 };

static unsigned char operations[LENGTH + 1];

unsigned long run(const unsigned char *list);

#define FETCH "movzbl (%rdi), %edx; lea 1(%rdi), %rdi\n"

__asm__(".data\n"
        "table: .quad op0, op1, op2, op3, op4, op5\n"
        "pointer: .quad leaf\n"
        "tally: .quad 0, 0\n"
        ".text\n"
        "run: lea table(%rip), %r8; xor %r11d, %r11d; xor %ecx, %ecx; xor %eax, %eax\n" FETCH
        "jmp *(%r8,%rdx,8)\n"
        "op0: lea 1(%r11,%r11,2), %r11; add %rcx, %r11\n" FETCH "jmp *(%r8,%rdx,8)\n"
        "op1: call *pointer(%rip); adc %rax, %rcx\n" FETCH "mov (%r8,%rdx,8), %rax; jmp *%rax\n"
        "op2: xor %r11, %rcx; lea leaf(%rip), %r11; call *%r11; sbb %r11, %r11\n" FETCH
        "mov (%r8,%rdx,8), %r9; bt $3, %ecx; jmp *%r9\n"
        "op3: mov %rcx, %rax; add %ah, tally(%rip); add %r11, tally(%rip); add tally(%rip), %rcx\n"
        "add %rcx, %r11\n" FETCH "mov (%r8,%rdx,8), %rcx; push %rcx; mov %r11, %rcx; ret\n"
        "op4: push %rdi; mov %cl, %al; and $3, %ecx; lea tally+8(%rip), %rdi; rep stosb; pop %rdi\n"
        "add tally+8(%rip), %r11; mov %r11, %rcx\n" FETCH "jmp *(%r8,%rdx,8)\n"
        "op5: lea (%r11,%rcx), %rax; ret\n"
        "leaf: lea 7(%rcx,%rcx,4), %rax; bt $2, %eax; ret\n");

static void on_alarm(int number) { (void)number; }

int main(void) {
    unsigned chance = 1;
    for (int at = 1; at < LENGTH; at++) {
        chance = chance * 1103515245 + 12345;
        unsigned step = chance >> 28 == 0 ? chance >> 16 : at < LENGTH / 2 ? 1 : 2;
        operations[at] = (unsigned char)((operations[at - 1] + step) % KINDS);
    }
    operations[LENGTH] = KINDS;
    FILE *file = fopen("operations", "w");
    if (!file || fwrite(operations, sizeof operations, 1, file) != 1 || fclose(file)) return 1;
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 7000}, {0, 7000}}, NULL);
    for (int round = 0; round < 2; round++) printf("%lx\n", run(operations));
}
