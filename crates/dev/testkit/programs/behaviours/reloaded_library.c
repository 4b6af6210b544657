// Libraries that are loaded at the same address in turn each run their own code.
#include "check.h"
#include <dlfcn.h>

#ifdef LIBRARY
int answer(int argument);
int answer(int argument) { return LIBRARY == 1 ? argument + 1 : argument > 3 ? atoi("70") : 0; }
#else
static int ask(const char *path, void **address) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library && (*address = dlsym(library, "answer")));
    int result = ((int (*)(int))*address)(5);
    CHECK(dlclose(library) == 0);
    return result;
}

int main(void) {
    for (int i = 0; i < 3; i++) {
        void *first = NULL, *second = NULL;
        CHECK(ask("./first.so", &first) == 6 && ask("./second.so", &second) == 70);
        CHECK((uintptr_t)first / PAGE == (uintptr_t)second / PAGE);
    }
    return ok();
}
#endif
