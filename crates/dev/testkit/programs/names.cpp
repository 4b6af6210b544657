// Spins in a C++ method of a class template.
#include "spin.h"

namespace geometry {
template <typename Number> struct Mesh {
    FRAME void refine(Number ms, const char *) { SPIN(ms); }
};
} // namespace geometry

int main() {
    geometry::Mesh<int>().refine(300, "");
    return 0;
}
