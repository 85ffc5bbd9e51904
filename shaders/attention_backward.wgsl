// The gradient of attention's queries, or those of its keys and values. Each tile of weights is made
// again from its scores and the forward pass's statistics.

const OUTPUT_GRADIENT = Matrix(/*{OUTPUT_GRADIENT}*/, VALUE_WIDTH, false);
// Of the queries or of the keys, whichever the rows are.
const ROW_GRADIENT = Matrix(0, KEY_WIDTH, ROWS_ARE_KEYS);
const VALUE_GRADIENT = Matrix(1, VALUE_WIDTH, true);

// For each query in the tile: its shift, the reciprocal of its total, and its delta.
const TILE_QUERIES = select(ROWS, COLUMNS, ROWS_ARE_KEYS);
var<workgroup> statistics: array<vec3<f32>, TILE_QUERIES>;

fn statistic_at(address: i32) -> f32 { return as_f32(/*{STATISTICS_WORD}*/); }
fn delta_at(address: i32) -> f32 { return as_f32(/*{DELTA_WORD}*/); }

fn read_statistics(first: i32) {
    if thread < TILE_QUERIES {
        let point = point_of(false, min(first + thread, count_of(false) - 1));
        let address = address_of(/*{STATISTICS}*/, point);
        let total = max_f32(statistic_at(address + 1), 0.5);
        statistics[thread] = vec3(statistic_at(address), 1.0 / total, delta_at(address_of(/*{DELTA}*/, point)));
    }
}

// From a pair's two dot products: the weight of its value, and the gradient of its score.
fn differentiate(product: f32, weight_gradient: f32, i: i32, row: i32, j: i32) -> vec2<f32> {
    let pair = pair_of(i, row, j);
    let query = statistics[select(row_of(i, row), column_of(j), ROWS_ARE_KEYS)];
    let weight = exp(score_of(product, pair) - query.x) * query.y;
    let factor = kept(pair);
    return weight * vec2(factor, factor * weight_gradient - query.z);
}

fn shares_of(result: Matrix, row: i32) -> vec2<f32> {
    return vec2(select(1.0, scalar(SCALE), result.access == ROW_GRADIENT.access), 1.0);
}

fn add_stretch(stretch: vec2<i32>) {
    var row_sums = Sums();
    var value_sums = Sums();

    for (var left = stretch.x; left < stretch.y; left += COLUMNS) {
        if !enter_tile(left) {
            continue;
        }
        var weights: Tile;
        var gradients: Tile;
        if ROWS_ARE_KEYS {
            read_statistics(left);
            weights = dots(KEYS, QUERIES, left);
            gradients = dots(VALUES, OUTPUT_GRADIENT, left);
        } else {
            weights = dots(QUERIES, KEYS, left);
            gradients = dots(OUTPUT_GRADIENT, VALUES, left);
        }
        if has_rows() {
            /*{EACH i OF DOWN}*/ /*{EACH j OF QUAD}*/ /*{EACH row OF QUAD}*/ let both = differentiate(weights[i][j][row], gradients[i][j][row], i, row, j); weights[i][j][row] = both.x; gradients[i][j][row] = both.y;
        }
        let span = vec2(left, stretch.y);
        if ROWS_ARE_KEYS {
            add_weighted(&value_sums, weights, OUTPUT_GRADIENT, span);
            add_weighted(&row_sums, gradients, QUERIES, span);
        } else {
            add_weighted(&row_sums, gradients, KEYS, span);
        }
    }

    write_result(ROW_GRADIENT, row_sums);
    if ROWS_ARE_KEYS {
        write_result(VALUE_GRADIENT, value_sums);
    }
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let sweep = begin(workgroup_of(id), index);
    if !ROWS_ARE_KEYS {
        read_statistics(top);
    }
    // Rows that see nothing have results too.
    for (var start = sweep.x; start == sweep.x || start < sweep.y; start += STRETCH) {
        add_stretch(enter_stretch(sweep, start));
    }
}
