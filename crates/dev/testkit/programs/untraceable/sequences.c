// Lists a restartable sequence, as tcmalloc and librseq do.
#include "../behaviours/check.h"

__attribute__((used, section("__rseq_cs"))) static uint64_t descriptor[4];

int main(void) { return ok(); }
