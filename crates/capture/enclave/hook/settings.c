/* Reads .sgxperf, and what the recorder asks for in the same form. */
#include "hook.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_FILE = 64 << 10 };

struct settings settings;

/* Cuts off spaces and quotes, with the byte order marks and no-break spaces that editors add. */
static char *trim(char *text) {
    static const char margin[] = " \t\f\v\"'\xef\xbb\xbf\xff\xfe\xc2\xa0\x1a";
    text += strspn(text, margin);
    for (size_t length = strlen(text); length && strchr(margin, text[length - 1]);) text[--length] = 0;
    return text;
}

static bool is_one_of(const char *word, const char *const words[static 4]) {
    for (size_t index = 0; index < 4; index++)
        if (!strcasecmp(word, words[index])) return true;
    return false;
}

static void read_line(char *line, int number) {
    static bool always;
    static const struct {
        const char *name;
        bool *value;
    } keys[] = {{"CountAEX", &settings.count_exits},     {"TraceAEX", &settings.trace_exits},
                {"TracePaging", &settings.trace_paging}, {"Benchmode", &settings.no_file},
                {"WorkingSet", &settings.working_set},   {"UseSampling", &always}};
    line[strcspn(line, "#;/")] = 0;
    char *value = line + strcspn(line, "=:");
    if (*value) *value++ = 0;
    const char *name = trim(line);
    value = trim(value);
    if (!*name && !*value) return;
    for (size_t index = 0; index < COUNT(keys); index++) {
        if (strcasecmp(name, keys[index].name)) continue;
        bool is_on = is_one_of(value, (const char *[]){"true", "1", "yes", "on"});
        if (is_on || is_one_of(value, (const char *[]){"false", "0", "no", "off"}))
            *keys[index].value = is_on;
        else
            warn(BAD_SETTING, ".sgxperf:%d: %s takes true or false, not \"%.40s\"", number, keys[index].name, value);
        return;
    }
    warn(BAD_SETTING, ".sgxperf:%d: unknown key \"%.40s\"; the keys are CountAEX, TraceAEX, TracePaging, WorkingSet and Benchmode",
         number, name);
}

static void read_text(char *text) {
    for (int number = 1; *text; number++) {
        char *end = text + strcspn(text, "\r\n"), *next = end + (*end != 0) + (end[0] == '\r' && end[1] == '\n');
        *end = 0;
        read_line(text, number);
        text = next;
    }
}

void read_settings(const char *folder) {
    static char text[LONGEST_FILE + 2], path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/.sgxperf", folder);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = descriptor < 0 ? -1 : read(descriptor, text, LONGEST_FILE + 1);
    if (length < 0 && errno != ENOENT) warn(BAD_SETTING, ".sgxperf cannot be read: %s", strerror(errno));
    if (descriptor >= 0) close(descriptor);
    if (length > LONGEST_FILE) {
        warn(BAD_SETTING, ".sgxperf is larger than 64 KiB, and is not used");
        length = 0;
    }
    /* Without its zeros, UTF-16 reads as ASCII. */
    char *end = text;
    for (ssize_t index = 0; index < length; index++)
        if (text[index]) *end++ = text[index];
    *end = 0;
    read_text(text);
    snprintf(text, sizeof text, "%s", getenv("COREGLASS_ENCLAVE") ?: "");
    read_text(text);
    settings.count_exits |= settings.trace_exits;
}
