// Functions that share a short name. Each is called a number of times that no other is.
#define APART __attribute__((noinline))

static volatile long total;

APART void parse(int value) { total = total + value; }
APART void parse(const char *text) { total = total + *text; }

namespace {
struct Reader {
    __attribute__((always_inline)) void next() { total = total * 3; }
};
struct Writer {
    __attribute__((always_inline)) void next() { total = total * 5; }
};
} // namespace

template <class Body> APART void repeat(int times, Body body) {
    for (volatile int round = 0; round < times; round = round + 1) body();
}

// A linker may fold these two.
APART long encode(long value) { return value * 7 + total; }
APART long decode(long value) { return value * 7 + total; }

int main(int count, char **words) {
    repeat(11, [&] { parse(count); });
    repeat(12, [&] { parse(*words); });
    repeat(13, []() APART { Reader().next(); });
    repeat(14, []() APART { Writer().next(); });
    repeat(15, [] { total = encode(total); });
    repeat(16, [] { total = decode(total); });
}
