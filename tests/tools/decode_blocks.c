/* decode_blocks TYPE_ID: reads blocks from standard input and writes their values as f32. Without an argument
 * it lists the ids of GGUF's types. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/quant/types.h"

int main(int argc, char **argv) {
    if (argc < 2) {
        for (uint32_t id = 0; id < GGUF_TYPE_LIMIT; id++)
            if (type_info(id)) printf("%u\n", id);
        return 0;
    }
    uint32_t id = (uint32_t)strtoul(argv[1], NULL, 10);
    const struct type_info *info = type_info(id);
    if (!info) return 1;
    float values[MAX_BLOCK_VALUES];
    uint8_t block[sizeof values];
    while (fread(block, (size_t)info->block_bytes, 1, stdin) == 1) {
        type_decode(id, block, 1, values);
        fwrite(values, sizeof *values, (size_t)info->block_values, stdout);
    }
    return 0;
}
