/* The scores by which sparse attention chooses blocks. */
#include "args/qsa.h"
#include "portable/values.h"

enum {
    DIM_STEPS = QSA_HEAD_SIZE / TILE,
    PIECE_SIZE = TILE * PANEL, /* values of 16 swizzled rows, the unit of shared memory here */
    QUERY_WIDTH = QSA_HEADS * QSA_HEAD_SIZE,
    INPUT_WIDTH = QUERY_WIDTH + QSA_HEAD_SIZE,
    MAX_DIM_STEPS = 2 * DIM_STEPS,
    QUERY_TILES = GDN_CHUNK / TILE
};

/* Where a value of a tile of 16 rows lies. */
DEVICE int tile_place(int row, int col) {
    return col / PANEL * PIECE_SIZE + row * PANEL + (col % PANEL ^ panel_swizzle(row));
}

DEVICE int wave_page(int i) { return block_x() * SCORE_PAGES + wave_index() * SCORE_WAVE_PAGES + i; }

/* Keys from n_blocks on are stale, and zeros take their place. */
DEVICE void load_keys(const struct select_args *a, int first_page, int n_blocks,
                      struct frag_b keys[SCORE_WAVE_PAGES][DIM_STEPS]) {
    h16 *tiles = (h16 *)shared_memory() + wave_index() * SCORE_WAVE_PAGES * TILE * QSA_HEAD_SIZE;
    UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) {
        int page = a->batch.pages[first_page + min_int(wave_page(i), (n_blocks - 1) / QSA_PAGE_BLOCKS)];
        const h16 *from = (const h16 *)(a->keys + page * a->page_bytes);
        UNROLL for (int first = 0; first < TILE * QSA_HEAD_SIZE; first += WAVE * RUN) {
            int place = first + lane_index() * RUN, row = place / QSA_HEAD_SIZE;
            copy_async(tiles + i * TILE * QSA_HEAD_SIZE + tile_place(row, place % QSA_HEAD_SIZE),
                       from + place, wave_page(i) * QSA_PAGE_BLOCKS + row < n_blocks);
        }
    }
    copy_commit();
    copy_wait(0);
    wave_sync();
    UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) {
        UNROLL for (int k = 0; k < DIM_STEPS; k++) {
            keys[i][k] = load_b_swizzled(tiles + i * TILE * QSA_HEAD_SIZE + k * TILE / PANEL * PIECE_SIZE,
                                         k * TILE % PANEL);
        }
    }
}

/* Commits the first tile as one group of copies, and the others as a second. */
DEVICE void load_queries(const struct select_args *a, int first_row, int n_rows) {
    enum { LANES = QUERY_WIDTH / RUN };
    int col = thread_index() % LANES * RUN;
    UNROLL for (int tile = 0; tile < QUERY_TILES; tile++) {
        UNROLL for (int first = 0; first < TILE; first += SCORE_THREADS / LANES) {
            int row = first + thread_index() / LANES;
            if (tile * TILE < n_rows)
                copy_async((h16 *)shared_memory() + tile * TILE * QUERY_WIDTH + tile_place(row, col),
                           a->queries + (size_t)(first_row + tile * TILE + row) * INPUT_WIDTH + col,
                           tile * TILE + row < n_rows);
        }
        if (tile == 0) copy_commit();
    }
    copy_commit();
}

DEVICE void score_tile(const h16 *queries, struct frag_b keys[SCORE_WAVE_PAGES][DIM_STEPS],
                       struct acc scores[SCORE_WAVE_PAGES]) {
    UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) { scores[i] = acc_zero(); }
    NO_UNROLL for (int head = 0; head < QSA_HEADS; head++, queries += TILE * QSA_HEAD_SIZE) {
        struct acc products[SCORE_WAVE_PAGES];
        UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) { products[i] = acc_zero(); }
        UNROLL for (int k = 0; k < DIM_STEPS; k++) {
            struct frag_a query = load_a_swizzled(queries + k * TILE / PANEL * PIECE_SIZE, k * TILE % PANEL);
            UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) { acc_step(&products[i], query, keys[i][k]); }
        }
        UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) {
            UNROLL for (int e = 0; e < ACC_SIZE; e++) { scores[i].v[e] += fmaxf(products[i].v[e], 0); }
        }
    }
}

/* A page's maximum leaves out the blocks that a query cannot see yet. */
DEVICE void store_scores(const struct select_args *a, struct acc scores, int page, int first_row, int n_rows,
                         int first_position) {
    UNROLL for (int slot = 0; slot < ACC_SLOTS; slot++) {
        int n_seen = (first_position + slot_row(slot) + 1) / QSA_BLOCK - page * QSA_PAGE_BLOCKS;
        float max = 0;
        UNROLL for (int e = 0; e < ACC_SIZE; e++) {
            if (acc_slot(e) == slot && acc_col(e) < n_seen) max = fmaxf(max, scores.v[e]);
        }
        max = row_max(max);
        if (slot_row(slot) >= n_rows || n_seen <= 0) continue;
        size_t place = (size_t)(first_row + slot_row(slot) - a->first_row) * a->n_pages + page;
        store_slot_f32(a->scores + place * QSA_PAGE_BLOCKS, scores, slot, TILE);
        if (acc_col(0) == 0) a->maxima[place] = max;
    }
}

/* The rows of a chunk that are in the pass. */
struct chunk_rows {
    int first_row, n_rows, position;
    int n_blocks; /* whole ones, after the last row */
    int first_page;
};

DEVICE struct chunk_rows find_chunk_rows(const struct select_args *a) {
    struct chunk_info chunk = a->batch.chunks[a->first_chunk + block_y()];
    int position = chunk.position < chunk.span.position ? chunk.span.position : chunk.position;
    int end = min_int(chunk.position + GDN_CHUNK, chunk.span.position + chunk.span.n_rows);
    struct chunk_rows rows = {chunk.span.first_row + position - chunk.span.position, end - position, position,
                              end / QSA_BLOCK, chunk.span.first_page};
    return rows;
}

/* score_blocks: score[row][block] = sum over heads of max(query[row][head] . key[block], 0), for
 *         QSA_HEADS heads of QSA_HEAD_SIZE.
 * Grid:   x = group of SCORE_PAGES pages; y = chunk of up to 64 rows, from first_chunk. A wave holds the keys
 *         of two pages in registers, and every head of every query of the chunk passes them.
 * Reads:  the queries and block keys of index_rows.
 * Writes: `scores` and `maxima` of each page in which a row sees a whole block. A chunk whose rows are all
 *         dense writes nothing.
 * Order:  a head's product takes its 8 matrix steps ascending from zero, as a product with the keys as
 *         weights does. The heads' positive parts are added ascending from +0. */
KERNEL(score_blocks, SCORE_THREADS, 2, select_args) {
    struct chunk_rows rows = find_chunk_rows(a);
    int first_row = rows.first_row, n_rows = rows.n_rows, n_blocks = rows.n_blocks;
    if (n_blocks <= a->n_kept || block_x() * SCORE_PAGES * QSA_PAGE_BLOCKS >= n_blocks) return;
    struct frag_b keys[SCORE_WAVE_PAGES][DIM_STEPS];
    load_keys(a, rows.first_page, n_blocks, keys);
    block_sync();
    load_queries(a, first_row, n_rows);
    NO_UNROLL for (int row = 0; row < n_rows; row += TILE) {
        if (row == 0)
            copy_wait(1);
        else
            copy_wait(0);
        if (row <= TILE) block_sync();
        if (wave_page(0) * QSA_PAGE_BLOCKS >= n_blocks) continue;
        struct acc scores[SCORE_WAVE_PAGES];
        score_tile((const h16 *)shared_memory() + row * QUERY_WIDTH, keys, scores);
        UNROLL for (int i = 0; i < SCORE_WAVE_PAGES; i++) {
            store_scores(a, scores[i], wave_page(i), first_row + row, n_rows - row, rows.position + row);
        }
    }
}

/* ---- Other indexers, whose queries do not fit shared memory at once. `size` is a constant at each call.
 * ---- */

/* As load_keys, for one page. */
DEVICE void load_page(const struct select_args *a, struct chunk_rows rows, int page, int size,
                      struct frag_b keys[MAX_DIM_STEPS]) {
    h16 *tile = (h16 *)shared_memory() + wave_index() * TILE * size;
    int stored = a->batch.pages[rows.first_page + min_int(page, (rows.n_blocks - 1) / QSA_PAGE_BLOCKS)];
    const h16 *from = (const h16 *)(a->keys + stored * a->page_bytes);
    UNROLL for (int first = 0; first < TILE * size; first += WAVE * RUN) {
        int place = first + lane_index() * RUN, row = place / size;
        copy_async(tile + tile_place(row, place % size), from + place,
                   page * QSA_PAGE_BLOCKS + row < rows.n_blocks);
    }
    copy_commit();
    copy_wait(0);
    wave_sync();
    UNROLL for (int k = 0; k < size / TILE; k++) {
        keys[k] = load_b_swizzled(tile + k * TILE / PANEL * PIECE_SIZE, k * TILE % PANEL);
    }
}

/* Even and odd heads take turns in two buffers of [QUERY_TILES][TILE][size]. */
DEVICE h16 *head_buffer(int head, int size) { return (h16 *)shared_memory() + head % 2 * GDN_CHUNK * size; }

/* Commits one group of copies, which is empty past the last head. */
DEVICE void load_head(const struct select_args *a, struct chunk_rows rows, int head, int size) {
    int n_lanes = size / RUN, col = thread_index() % n_lanes * RUN;
    int n_rows = head < a->n_heads ? (rows.n_rows + TILE - 1) / TILE * TILE : 0;
    NO_UNROLL for (int row = thread_index() / n_lanes; row < n_rows; row += SCORE_THREADS / n_lanes) {
        size_t source_row = (size_t)rows.first_row + min_int(row, rows.n_rows - 1);
        copy_async(head_buffer(head, size) + row / TILE * TILE * size + tile_place(row % TILE, col),
                   a->queries + (source_row * (a->n_heads + 1) + head) * size + col, row < rows.n_rows);
    }
    copy_commit();
}

DEVICE void add_head(const h16 *queries, const struct frag_b keys[MAX_DIM_STEPS], int size,
                     struct acc *scores) {
    struct acc products = acc_zero();
    UNROLL for (int k = 0; k < size / TILE; k++) {
        acc_step(&products, load_a_swizzled(queries + k * TILE / PANEL * PIECE_SIZE, k * TILE % PANEL),
                 keys[k]);
    }
    UNROLL for (int e = 0; e < ACC_SIZE; e++) { scores->v[e] += fmaxf(products.v[e], 0); }
}

/* score_by_head_SIZE: as score_blocks, in the same order, for n_heads heads of SIZE.
 * Grid:   x = group of SCORE_WAVES pages; y = chunk. A wave holds the keys of one page in registers, and the
 *         chunk's queries pass them a head at a time. */
DEVICE void score_by_head(const struct select_args *a, int size) {
    struct chunk_rows rows = find_chunk_rows(a);
    if (rows.n_blocks <= a->n_kept || block_x() * SCORE_WAVES * QSA_PAGE_BLOCKS >= rows.n_blocks) return;
    int page = block_x() * SCORE_WAVES + wave_index();
    int n_rows = page * QSA_PAGE_BLOCKS < rows.n_blocks ? rows.n_rows : 0; /* that this wave scores */
    struct frag_b keys[MAX_DIM_STEPS];
    load_page(a, rows, page, size, keys);
    block_sync();

    struct acc scores[QUERY_TILES];
    UNROLL for (int tile = 0; tile < QUERY_TILES; tile++) { scores[tile] = acc_zero(); }
    load_head(a, rows, 0, size);
    NO_UNROLL for (int head = 0; head < a->n_heads; head++) {
        copy_wait(0);
        block_sync(); /* this head has arrived, and every wave is done with the other buffer */
        load_head(a, rows, head + 1, size);
        UNROLL for (int tile = 0; tile < QUERY_TILES; tile++) {
            if (tile * TILE < n_rows)
                add_head(head_buffer(head, size) + tile * TILE * size, keys, size, &scores[tile]);
        }
    }
    UNROLL for (int tile = 0; tile < QUERY_TILES; tile++) {
        int row = tile * TILE;
        if (row < n_rows)
            store_scores(a, scores[tile], page, rows.first_row + row, n_rows - row, rows.position + row);
    }
}

KERNEL(score_by_head_128, SCORE_THREADS, 2, select_args) { score_by_head(a, QSA_HEAD_SIZE); }
KERNEL(score_by_head_256, SCORE_THREADS, 2, select_args) { score_by_head(a, 2 * QSA_HEAD_SIZE); }
