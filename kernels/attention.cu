// What the passes of attention share. `src/graph/composite/attention.rs` says what they compute.
//
// A block owns some *rows* of the scores, and sweeps along them one tile of *columns* at a time. Rows
// are queries and columns are keys, or the other way round for the keys' gradient. So every result is
// summed by one thread, in one order. A tile lives in registers, between two products:
//
//     dots:          tile[row, column] = Σ a[row, d] b[column, d]
//     add_weighted:  sums[row, d]     += Σ tile[row, column] b[column, d]
//
// The heads of a group are interleaved, as if they were more queries. They then share each tile of
// keys, and the queries that see a key are still one range.

constexpr int GROUP = 2;
constexpr int QUERY_COUNT = 3;
constexpr int KEY_COUNT = 4;
constexpr int LEAST_DISTANCE = 5;
constexpr int GREATEST_DISTANCE = 6;
constexpr int BATCHES = 7;
constexpr int SCALE = /*{SCALARS}*/;
constexpr int DROP_RATE = SCALE + 1;
constexpr int BOOST = SCALE + 2;
constexpr int SEED = SCALE + 3;

constexpr bool ROWS_ARE_KEYS = /*{ROWS_ARE_KEYS}*/;
constexpr bool HAS_BOOLEAN_MASK = /*{HAS_BOOLEAN_MASK}*/;
constexpr bool HAS_ADDITIVE_MASK = /*{HAS_ADDITIVE_MASK}*/;
constexpr bool HAS_DOCUMENTS = /*{HAS_DOCUMENTS}*/;
constexpr bool HAS_DROPOUT = /*{HAS_DROPOUT}*/;
constexpr int KEY_WIDTH = /*{KEY_WIDTH}*/;
constexpr int VALUE_WIDTH = /*{VALUE_WIDTH}*/;

// An operand with `WIDTH` elements for each query, or for each key.
template <int access, int width, bool is_by_key> struct Matrix {
    static constexpr int ACCESS = access, WIDTH = width;
    static constexpr bool IS_BY_KEY = is_by_key;
};

using Queries = Matrix</*{QUERIES}*/, KEY_WIDTH, false>;
using Keys = Matrix</*{KEYS}*/, KEY_WIDTH, true>;
using Values = Matrix</*{VALUES}*/, VALUE_WIDTH, true>;

// The threads are a square. Each has `DOWN` quads of rows, and in those four columns of a tile and
// `STRIPS` quads of a result. They lie a whole side apart, so that neighbours read neighbours.
constexpr int SIDE = 16;
constexpr int DOWN = /*{DOWN}*/;
constexpr int STRIPS = /*{STRIPS}*/;
constexpr int OWN_ROWS = 4 * DOWN;
constexpr int ROWS = SIDE * OWN_ROWS;
constexpr int COLUMNS = 4 * SIDE;
// A sweep merges its sums into the results after this many columns, so that they never dwarf their terms.
constexpr int STRETCH = /*{STRETCH}*/;

#define UNROLLED(n, count) _Pragma("unroll") for (int n = 0; n < (count); n++)

struct alignas(16) Floats {
    float at[4];
};

// A thread's part of each.
using Tile = float[OWN_ROWS][4];
using PerRow = float[OWN_ROWS];
using Sums = Floats[OWN_ROWS][STRIPS];

// Factors pass through shared memory in slabs, of `DEPTH` quads for `dots` and of `TERMS` columns for
// `add_weighted`. Two spare quads in a line stagger the banks.
constexpr int DEPTH = 4;
constexpr int TERMS = /*{TERMS}*/;
constexpr int ROW_PITCH = ROWS + 2;
constexpr int COLUMN_PITCH = COLUMNS + 2;
constexpr int WEIGHT_PITCH = ROWS / 4 + 2;
constexpr int RESULT_QUADS = SIDE * STRIPS;
__shared__ Floats row_slab[SIDE * WEIGHT_PITCH];
__shared__ Floats column_slab[TERMS * RESULT_QUADS > DEPTH * COLUMN_PITCH ? TERMS * RESULT_QUADS : DEPTH * COLUMN_PITCH];

// A row's label plus a column's is their pair's, whose `document` is a difference.
struct alignas(16) Label {
    int distance, mask, position, document;
};

__shared__ Label row_labels[ROWS], column_labels[COLUMNS];

// Along the launch's last three axes.
struct Point {
    int head, query, key;
};

// What the sums and the earlier contents of a result are multiplied by.
struct Shares {
    float sums, earlier;
};

INLINE float minus_infinity() { return as_f32(0xff800000u); }
INLINE int clamp(int x, int low, int high) { return min_i32(max_i32(x, low), high); }

struct Launch : Operands {
    INLINE float scalar(int n) const { return as_f32(word_i32(argument(n))); }
    INLINE int count_of(bool is_key) const { return is_key ? argument(KEY_COUNT) : argument(GROUP) * argument(QUERY_COUNT); }

    // The n-th query or key.
    INLINE Point point_of(bool is_key, int n) const {
        if (is_key) return {0, 0, n};
        const int query = quotient(n, argument(GROUP));
        return {n - query * argument(GROUP), query, 0};
    }

    INLINE int offset_of(int access, Point point) const {
        const int strides = /*{STRIDES}*/;
        const int of_query = advance(mul_i32(point.head, argument(strides)), point.query, argument(strides + 1));
        return advance(of_query, point.key, argument(strides + 2));
    }

    template <int access> INLINE Quad quad_at(int first, int count) const {
    /*{QUADS}*/
    }

    INLINE unsigned mask_at(int address) const { return /*{MASK_WORD}*/; }

    INLINE int document_at(bool is_key, int address) const {
        return as_i32(is_key ? /*{KEY_DOCUMENTS_WORD}*/ : /*{QUERY_DOCUMENTS_WORD}*/);
    }

    INLINE float statistic_at(int address) const { return as_f32(/*{STATISTICS_WORD}*/); }
    INLINE float delta_at(int address) const { return as_f32(/*{DELTA_WORD}*/); }

    INLINE void find_origins(int batch, int* origins) const {
    /*{ORIGINS}*/
    }

    INLINE float score_of(float product, Label pair) const {
        const bool is_visible = between(pair.distance, argument(LEAST_DISTANCE), argument(GREATEST_DISTANCE)) &
                                (!HAS_DOCUMENTS || pair.document == 0) & (!HAS_BOOLEAN_MASK || mask_at(pair.mask));
        const float scaled = mul_f32(scalar(SCALE), product);
        const float score = HAS_ADDITIVE_MASK ? scaled + as_f32(mask_at(pair.mask)) : scaled;
        return is_visible ? score : minus_infinity();
    }

    // What dropout multiplies a pair's weight by.
    INLINE float kept(Label pair) const {
        if (!HAS_DROPOUT) return 1.0f;
        const float draw = uniform_i32(mix_i32(mix_i32(pair.position, argument(SEED)), argument(SEED + 1)));
        return draw < scalar(DROP_RATE) ? 0.0f : scalar(BOOST);
    }
};

// One thread's part in a block's sweep.
struct Sweep {
    const Launch& launch;
    int thread, down, across;
    // The block's first row, and the address at which each access starts for its batch.
    int top, origins[/*{ACCESSES}*/];
    bool has_rows;
    // The columns that the band lets its rows see, and the range of the rows' documents.
    int begin, end, least_document, greatest_document;

    INLINE explicit Sweep(const Launch& launch) : launch(launch), thread(threadIdx.x) {
        // Each four threads are two by two, so that every read of a slab is shared with a neighbour.
        across = (thread & 1) | (thread >> 1 & 14);
        down = (thread >> 1 & 1) | (thread >> 4 & 14);
        launch.find_origins(launch.workgroup() % launch.argument(BATCHES), origins);

        // The longest sweeps start first: under a causal band, those of late queries and of early keys.
        const int rows = launch.count_of(ROWS_ARE_KEYS), turn = launch.workgroup() / launch.argument(BATCHES);
        top = ROWS * (ROWS_ARE_KEYS ? turn : (rows - 1) / ROWS - turn);
        has_rows = top + row_of(0) < rows;

        if (thread < ROWS) {
            Label label = label_of(ROWS_ARE_KEYS, top + thread);
            label.mask = add_i32(label.mask, origins[/*{MASK}*/]);
            label.position = add_i32(label.position, origins[/*{POSITION}*/]);
            row_labels[thread] = label;
        }
        if (HAS_DOCUMENTS) {
            __syncthreads();
            least_document = greatest_document = row_labels[0].document;
            for (int row = 1; row < ROWS && thread < COLUMNS; row++) {
                least_document = min_i32(least_document, row_labels[row].document);
                greatest_document = max_i32(greatest_document, row_labels[row].document);
            }
        }

        const int bottom = min_i32(top + ROWS, rows) - 1, group = launch.argument(GROUP);
        const int least = launch.argument(LEAST_DISTANCE), greatest = launch.argument(GREATEST_DISTANCE);
        if (ROWS_ARE_KEYS) {
            begin = clamp(top - greatest, 0, launch.argument(QUERY_COUNT)) * group;
            end = clamp(bottom - least + 1, 0, launch.argument(QUERY_COUNT)) * group;
        } else {
            begin = clamp(top / group + least, 0, launch.argument(KEY_COUNT));
            end = clamp(bottom / group + greatest + 1, 0, launch.argument(KEY_COUNT));
        }
    }

    INLINE int row_of(int i) const { return 4 * (i / 4 * SIDE + down) + i % 4; }
    INLINE int column_of(int j) const { return j * SIDE + across; }
    INLINE int address_of(int access, Point point) const { return add_i32(origins[access], launch.offset_of(access, point)); }

    // Whether the results hold the sums of an earlier launch, or of the stretches before `start`.
    INLINE bool accumulates(int start) const { return launch.argument(ACCUMULATE) || start > begin; }

    // A quad of the n-th query or key. Past the last of either, it is zero.
    template <typename Source> INLINE Floats fetch(int n, int quad) const {
        Floats floats = {};
        if (n < launch.count_of(Source::IS_BY_KEY) && 4 * quad < Source::WIDTH) {
            const int count = Source::WIDTH % 4 == 0 ? 4 : min_i32(Source::WIDTH - 4 * quad, 4);
            const int first = address_of(Source::ACCESS, launch.point_of(Source::IS_BY_KEY, n)) + 4 * quad;
            const Quad words = launch.quad_at<Source::ACCESS>(first, count);
            EACH(d) floats.at[d] = d < count ? as_f32(words.at[d]) : 0.0f;
        }
        return floats;
    }

    // Each sum is one chain of `fma` along the width, so every pass finds the same bits for a pair.
    template <typename Rows, typename Columns> INLINE void dots(Tile& tile, int left) const {
        constexpr int QUADS = (Rows::WIDTH + 3) / 4;
        const int line = thread / DEPTH, quad = thread % DEPTH;
        UNROLLED(i, OWN_ROWS) EACH(j) tile[i][j] = 0.0f;
#pragma unroll 1
        for (int next = 0;; next += DEPTH) {
            // The next slab is on its way while this one is multiplied.
            Floats next_rows[DOWN];
            UNROLLED(i, DOWN) next_rows[i] = fetch<Rows>(top + i * COLUMNS + line, next + quad);
            const Floats next_column = fetch<Columns>(left + line, next + quad);
            if (next > 0 && has_rows) {
                UNROLLED(depth, QUADS < DEPTH ? QUADS : DEPTH) {
                    Floats b[4];
                    EACH(j) b[j] = column_slab[depth * COLUMN_PITCH + column_of(j)];
                    UNROLLED(i, OWN_ROWS) {
                        const Floats a = row_slab[depth * ROW_PITCH + row_of(i)];
                        EACH(j) tile[i][j] = add_dot(tile[i][j], a, b[j]);
                    }
                }
            }
            if (next >= QUADS) break;
            __syncthreads();
            UNROLLED(i, DOWN) row_slab[quad * ROW_PITCH + i * COLUMNS + line] = next_rows[i];
            column_slab[quad * COLUMN_PITCH + line] = next_column;
            __syncthreads();
        }
    }

    static INLINE float add_dot(float sum, Floats a, Floats b) {
        return fmaf(a.at[3], b.at[3], fmaf(a.at[2], b.at[2], fmaf(a.at[1], b.at[1], fmaf(a.at[0], b.at[0], sum))));
    }

    template <typename Columns> INLINE void add_weighted(Sums& sums, const Tile& weights, int left) const {
        // The threads that fetch one column, and the quads that each of them takes.
        constexpr int SHARERS = WORKGROUP / TERMS, FETCHES = /*{FETCHES}*/;
        const int line = thread / SHARERS, quad = thread % SHARERS, count = min_i32(end - left, COLUMNS);
#pragma unroll 1
        for (int next = 0;; next += TERMS) {
            Floats next_quads[FETCHES] = {};
            if (next + line < count) {
                UNROLLED(n, FETCHES) next_quads[n] = fetch<Columns>(left + next + line, n * SHARERS + quad);
            }
            if (next > 0 && has_rows && 4 * across < Columns::WIDTH) {
                UNROLLED(term, TERMS) UNROLLED(strip, STRIPS) {
                    const Floats b = column_slab[term * RESULT_QUADS + column_of(strip)];
                    UNROLLED(i, DOWN) {
                        const Floats a = row_slab[term * WEIGHT_PITCH + i * SIDE + down];
                        EACH(row) add_multiple(sums[4 * i + row][strip], a.at[row], b);
                    }
                }
            }
            if (next >= count) break;
            __syncthreads();
            EACH(j) if (column_of(j) / TERMS == next / TERMS) {
                UNROLLED(i, DOWN) row_slab[across % TERMS * WEIGHT_PITCH + i * SIDE + down] = {
                    {weights[4 * i][j], weights[4 * i + 1][j], weights[4 * i + 2][j], weights[4 * i + 3][j]}};
            }
            UNROLLED(n, FETCHES) if (n * SHARERS + quad < RESULT_QUADS) {
                column_slab[line * RESULT_QUADS + n * SHARERS + quad] = next_quads[n];
            }
            __syncthreads();
        }
    }

    static INLINE void add_multiple(Floats& sum, float a, Floats b) {
        sum = {{fmaf(a, b.at[0], sum.at[0]), fmaf(a, b.at[1], sum.at[1]), fmaf(a, b.at[2], sum.at[2]), fmaf(a, b.at[3], sum.at[3])}};
    }

    // One past the end repeats the last, so that its addresses are safe, at a distance that no band has.
    INLINE Label label_of(bool is_key, int n) const {
        const int last = launch.count_of(is_key) - 1;
        const Point point = launch.point_of(is_key, min_i32(n, last));
        return {
            n > last ? as_i32(0x80000000u) : point.key - point.query,
            launch.offset_of(/*{MASK}*/, point),
            launch.offset_of(/*{POSITION}*/, point),
            launch.document_at(is_key, address_of(is_key ? /*{KEY_DOCUMENTS}*/ : /*{QUERY_DOCUMENTS}*/, point)),
        };
    }

    INLINE Label pair_of(int i, int j) const {
        const Label &row = row_labels[row_of(i)], &column = column_labels[column_of(j)];
        return {add_i32(row.distance, column.distance), add_i32(row.mask, column.mask),
                add_i32(row.position, column.position), sub_i32(row.document, column.document)};
    }

    // Labels a tile's columns, and returns whether any of them may be in the document of a row.
    INLINE bool enter_tile(int left) const {
        bool may_meet = false;
        if (thread < COLUMNS) {
            const Label label = label_of(!ROWS_ARE_KEYS, left + thread);
            column_labels[thread] = label;
            may_meet = HAS_DOCUMENTS && between(label.document, least_document, greatest_document);
        }
        return !HAS_DOCUMENTS || __syncthreads_or(may_meet);
    }

    // Stores a blend of the sums and of what the result holds, by the `shares_of` each row.
    template <typename Result, typename Layout, typename SharesOf>
    INLINE void write_result(unsigned* memory, bool accumulates, const Sums& sums, SharesOf shares_of) const {
        UNROLLED(i, OWN_ROWS) if (top + row_of(i) < launch.count_of(ROWS_ARE_KEYS)) {
            const int start = address_of(Result::ACCESS, launch.point_of(ROWS_ARE_KEYS, top + row_of(i)));
            const Shares shares = shares_of(row_of(i));
            UNROLLED(strip, STRIPS) if (4 * column_of(strip) < Result::WIDTH) {
                const int first = start + 4 * column_of(strip);
                const int count = Result::WIDTH % 4 == 0 ? 4 : min_i32(Result::WIDTH - 4 * column_of(strip), 4);
                Quad quad = {};
                if (accumulates) quad = load<Layout>(memory, first, 1, count);
                EACH(d) quad.at[d] = word_f32(add_unbiased(mul_f32(shares.earlier, as_f32(quad.at[d])), mul_f32(shares.sums, sums[i][strip].at[d]), 0));
                if (is_vector(first, 1, count)) {
                    Layout::set_vector(memory, first, quad);
                } else {
                    EACH(d) if (d < count) Layout::set(memory, first + d, quad.at[d]);
                }
            }
        }
    }
};

// A block may take all of a multiprocessor's registers.
#define ATTENTION_KERNEL extern "C" __global__ void __launch_bounds__(WORKGROUP, 1) run
