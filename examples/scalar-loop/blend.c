/* Fades one sound into another, again and again. */
#include <stdio.h>

enum { SAMPLES = 2048, ROUNDS = 300000 };

static float mixed[SAMPLES], voice[SAMPLES];

__attribute__((noipa)) void blend(float *into, const float *from, float part) {
    for (int at = 0; at < SAMPLES; at++) into[at] += part * (from[at] - into[at]);
}

int main(void) {
    for (int at = 0; at < SAMPLES; at++) voice[at] = (float)(at % 100 + 1);
    for (int round = 0; round < ROUNDS; round++) blend(mixed, voice, 0.00001f);
    printf("%f\n", mixed[42]);
    return 0;
}
