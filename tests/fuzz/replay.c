/* Without libFuzzer, a target tries its seeds and then the files that its arguments name. */
#include "base/file_map.h"
#include "fuzz.h"

int main(int argc, char **argv) {
    LLVMFuzzerInitialize(&argc, &argv);
    for (int i = 1; i < argc; i++) {
        struct file_map map;
        idem_error err;
        REQUIRE(fuzz_succeeded(file_map_open(argv[i], &map, &err), &err));
        LLVMFuzzerTestOneInput(map.data, map.size);
        file_map_close(&map);
    }
    return 0;
}
