/* A kernel for 64-bit RISC-V with the habits of xv6. Each process has a stack in the kernel, and its handler
 * switches from that to a loop that chooses the next. All programs are linked at one address, where the kernel puts
 * that of the process that runs. With PROGRAM this is such a program, whose file the emulator loads as it is.
 *
 * Four processes start with programs 0, 1, 0 and 2, and the third then changes to program 1. */
#include "virt.h"

#define KEPT __attribute__((noipa))

enum call { YIELD, EXEC, EXIT };

#ifdef PROGRAM
KEPT long ask(long call) {
    register long argument __asm("a0") = call;
    __asm volatile("ecall" : "+r"(argument)::"memory");
    return argument;
}

/* Each program has this under a name of its own, with the same bytes at the same address. */
KEPT void PROGRAM(void) { __asm volatile("nop"); }

#define TEXT(number) #number
#define FILLER(number) ".rept 200\nli t0, " TEXT(number) "\n.endr"

KEPT void run(void) {
    for (int round = 0; round < 10; round++) PROGRAM(), ask(YIELD);
    __asm volatile(FILLER(FILL)::: "t0");
    ask(EXEC);
    ask(EXIT);
}

__attribute__((naked, section(".first"))) void reset(void) { __asm("call run"); }
#else
enum { PROCESSES = 4, USER = 0x80100000, FILES = 0x80200000, FILE_SIZE = 0x10000, CODE_IN_FILE = 0x1000 };

struct process {
    unsigned long user[32], context[14], stack[256], user_stack[64];
    int program, is_over;
};

static struct process processes[PROCESSES] __attribute__((aligned(16)));
static unsigned long scheduler[14];
struct process *current;
void swtch(unsigned long *from, unsigned long *to), resume(struct process *), trap(void);

KEPT void back_to_user(void) {
    const unsigned long *code = (void *)(FILES + (unsigned long)current->program * FILE_SIZE + CODE_IN_FILE);
    for (int index = 0; index < 256; index++) ((volatile unsigned long *)USER)[index] = code[index];
    __asm volatile(".insn i 0x0f, 1, x0, x0, 0" ::: "memory"); /* fence.i */
    resume(current);
}

KEPT void serve(enum call call) {
    current->user[0] += 4;
    if (call == EXEC && current == &processes[2] && current->program == 0) current->program = 1, current->user[0] = USER;
    current->is_over = call == EXIT;
    if (call != EXEC) swtch(current->context, scheduler);
    back_to_user();
}

KEPT void start(void) {
    __asm volatile("csrw mtvec, %0" ::"r"(trap));
    for (int index = 0; index < PROCESSES; index++) {
        struct process *process = &processes[index];
        process->program = index == 3 ? 2 : index % 2;
        process->context[0] = (unsigned long)back_to_user, process->context[1] = (unsigned long)&process->stack[256];
        process->user[0] = USER, process->user[2] = (unsigned long)&process->user_stack[64];
    }
    /* The order changes from round to round, so that no guess at it can be right. */
    for (unsigned draw = 1, left = PROCESSES; left; draw = draw * 1664525 + 1013904223) {
        current = &processes[draw >> 30];
        if (current->is_over) continue;
        swtch(scheduler, current->context);
        left -= (unsigned)current->is_over;
    }
    turn_off();
}

#define FUNCTION(name) ".text\n.balign 4\n.global " name "\n.type " name ", %function\n" name ":\n"
#define USERS(how) ".irp n, 1, 2, 8, 9, 18\n" how " x\\n, 8 * \\n(t6)\n.endr\n"
#define KERNELS(how, at) how " ra, 0(" at "); " how " sp, 8(" at ")\n.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8\n" how " s\\n, 16 + 8 * \\n(" at ")\n.endr\n"

__asm(".section .first, \"ax\"\n.global reset\n.type reset, %function\nreset: la sp, stack_top; call start\n"
      FUNCTION("swtch") KERNELS("sd", "a0") KERNELS("ld", "a1") "ret\n"
      FUNCTION("trap") "ld t6, current\n" USERS("sd") "csrr t0, mepc; sd t0, 0(t6); li t0, 8 * (32 + 14 + 256); add t0, t0, t6; mv sp, t0; call serve\n"
      FUNCTION("resume") "mv t6, a0; ld t0, 0(t6); csrw mepc, t0; li t0, 0x1800; csrw mstatus, t0\n" USERS("ld") "mret\n");
#endif
