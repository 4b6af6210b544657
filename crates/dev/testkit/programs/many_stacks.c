// Makes over two million distinct stacks, and then one call of `late`.
static volatile int sink;

static void right(int depth);

__attribute__((noipa)) static void left(int depth) {
    if (depth > 0) left(depth - 1), right(depth - 1);
    sink++;
}

__attribute__((noipa)) static void right(int depth) {
    if (depth > 0) left(depth - 1), right(depth - 1);
    sink++;
}

__attribute__((noipa)) static void inner(void) { sink++; }

__attribute__((noipa)) static void late(void) {
    inner();
    sink++;
}

int main(void) {
    left(21);
    late();
    return 0;
}
