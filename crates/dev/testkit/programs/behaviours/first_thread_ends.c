// A process goes on, and loads new code, after its first thread has ended.
#include "check.h"
#include <dlfcn.h>

static void *outlive(void *first) {
    CHECK(pthread_join((pthread_t)first, NULL) == 0);
    double (*root)(double) = (double (*)(double))dlsym(dlopen("libm.so.6", RTLD_NOW), "sqrt");
    CHECK(root && root(49) == 7);
    exit(ok());
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, outlive, (void *)pthread_self()) == 0);
    pthread_exit(NULL);
}
