// tree COUNT ROUNDS: fills and empties a std::map of strings, which is mostly allocation.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

using Tree = std::map<int, std::string>;

__attribute__((noipa)) static void fill(Tree &tree, int count) {
    for (int index = 0; index < count; index++)
        tree[static_cast<int>(static_cast<unsigned>(index) * 2654435761u >> 4)].assign(40, 'x'); // site: tree
}

int main(int, char **argv) {
    std::size_t total = 0;
    for (int round = std::atoi(argv[2]); round > 0; round--) {
        Tree tree;
        fill(tree, std::atoi(argv[1]));
        total += tree.size();
    }
    std::printf("%zu\n", total);
}
