/* Counts the visits to each page in a made-up log, and prints the most visited. */
#include <stdio.h>
#include <string.h>

enum { PAGES = 4000, VISITS = 100000, SLOTS = 8192 };

struct page {
    char path[24];
    int visits;
};

static struct page pages[SLOTS];

static unsigned hash(const char *text) {
    unsigned sum = 0;
    while (*text) sum = sum * 31 + (unsigned char)*text++;
    return sum;
}

/* Gives the page with this path, or else an empty slot for it. */
static struct page *find_page(const char *path) {
    unsigned slot = hash(path) % 8;
    while (pages[slot].visits && strcmp(pages[slot].path, path)) slot = (slot + 1) % SLOTS;
    return &pages[slot];
}

static void count_visit(unsigned number) {
    char path[sizeof pages->path];
    snprintf(path, sizeof path, "/article/%u", number % PAGES);
    struct page *page = find_page(path);
    if (page->visits++ == 0) strcpy(page->path, path);
}

int main(void) {
    unsigned random = 1;
    for (int visit = 0; visit < VISITS; visit++) count_visit((random = random * 1664525 + 1013904223) >> 8);
    const struct page *top = pages;
    for (int slot = 0; slot < SLOTS; slot++)
        if (pages[slot].visits > top->visits) top = &pages[slot];
    printf("%d visits to the top page\n", top->visits);
}
