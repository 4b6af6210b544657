/* Instructions that each touch many addresses. Usage: wide sweep PAGES|avx2|avx512 */
#include <immintrin.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "../spin.h"

enum { PAGE = 4096, PAGES = 64, ROUNDS = 1000 };
_Alignas(PAGE) static char source[PAGES * PAGE], target[PAGES * PAGE];
_Alignas(PAGE) static int table[2 * PAGE], scattered[PAGE];
static volatile long sum;

static void unprotect(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    mprotect((void *)((uintptr_t)info->si_addr & -(uintptr_t)PAGE), PAGE, PROT_READ | PROT_WRITE);
}

/* Each page that it comes to interrupts it. */
FRAME static void sweep(unsigned long pages) {
    void *from = source, *to = target;
    unsigned long words = pages * PAGE / 8;
    __asm__ volatile("rep movsq" : "+S"(from), "+D"(to), "+c"(words) : : "memory");
}

/* Five of eight narrow elements, and then two wide ones with negative indices. */
FRAME __attribute__((target("avx2"))) static void avx2(void) {
    __m256i index = _mm256_setr_epi32(0, 90, 1800, 2700, 3600, 4500, 5400, 6300);
    __m256i mask = _mm256_setr_epi32(-1, 0, -1, -1, 0, -1, 0, -1), found = mask;
    __m128i wide = _mm_i64gather_epi64((long long *)(table + 100), _mm_set_epi64x(-3, -40), 8);
    sum = _mm256_mask_i32gather_epi32(found, table, index, mask, 4)[0] + wide[0];
}

/* It gathers eleven elements, and scatters three. */
FRAME __attribute__((target("avx512f"))) static void avx512(void) {
    __m512i index = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 2000, 3000);
    __m512i found = _mm512_mask_i32gather_epi32(index, 0xf37a, index, table, 8);
    _mm512_mask_i32scatter_epi32(scattered, 0x8101, index, found, 4);
}

int main(int argc, char **argv) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = unprotect, .sa_flags = SA_SIGINFO}, 0);
    if (argc < 2 || mprotect(target, sizeof target, PROT_NONE)) return 2;
    if (!strcmp(argv[1], "sweep")) return sweep(strtoul(argv[2], 0, 10)), 0;
    for (int round = 0; round < ROUNDS; round++) {
        /* Some gathers are then interrupted between two elements. */
        if (round % 100 == 0) mprotect(table + PAGE, PAGE * sizeof *table, PROT_NONE);
        (strcmp(argv[1], "avx2") ? avx512 : avx2)();
    }
}
