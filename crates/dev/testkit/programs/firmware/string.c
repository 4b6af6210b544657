/* What FreeRTOS and its tasks need of a C library. */
#include "board.h"

#include <stddef.h>

KEPT void *memset(void *to, int value, size_t size) {
    for (volatile char *at = to; size--;) *at++ = (char)value;
    return to;
}

KEPT void *memcpy(void *to, const void *from, size_t size) {
    for (size_t at = 0; at < size; at++) ((volatile char *)to)[at] = ((const char *)from)[at];
    return to;
}

void say(unsigned number, char end) {
    char digits[10];
    int count = 0;
    do digits[count++] = (char)('0' + number % 10);
    while (number /= 10);
    while (count) print(digits[--count]);
    print(end);
}
