// The output of attention, by an online softmax. A row's weights are taken against its greatest score
// so far, and whatever has been summed decays when a tile brings a greater one.

const OUTPUT = Matrix(0, VALUE_WIDTH, false);
const STATISTICS = 1;

fn shift_of(greatest: vec4<f32>) -> vec4<f32> {
    let is_infinite = (bitcast<vec4<u32>>(greatest) & vec4(0x7fffffffu)) == vec4(INFINITY_WORD);
    return select(greatest, vec4<f32>(), is_infinite);
}

// Gives each thread of a row the maximum, or else the sum, of what they all have.
fn across_rows(own: PerRow, is_maximum: bool) -> PerRow {
    workgroupBarrier();
    /*{EACH i OF DOWN}*/ row_slab[across * WEIGHT_PITCH + i * SIDE + down] = own[i];
    workgroupBarrier();
    var whole: PerRow;
    /*{EACH i OF DOWN}*/ whole[i] = row_slab[i * SIDE + down];
    for (var other = 1; other < SIDE && has_rows(); other++) {
        /*{EACH i OF DOWN}*/ let part = row_slab[other * WEIGHT_PITCH + i * SIDE + down]; whole[i] = select(whole[i] + part, max(whole[i], part), is_maximum);
    }
    return whole;
}

// Stores a row's statistics, merged with those of earlier keys. It returns the shares that the sums
// and the earlier output have in the new one.
fn merge(row: i32, greatest: f32, total: f32) -> vec2<f32> {
    let address = address_of(STATISTICS, point_of(false, top + row));
    var earlier = vec2(minus_infinity(), 0.0);
    if accumulates && word1(address + 1) != 0 {
        earlier = vec2(as_f32(word1(address)), as_f32(word1(address + 1)));
    }
    let shift = shift_of(vec4(max(greatest, earlier.x))).x;
    let shares = vec2(exp(greatest - shift), exp(earlier.x - shift) * earlier.y);
    let merged = add_unbiased(shares.y, shares.x * total, 0);
    memory1[address] = word_f32(shift);
    memory1[address + 1] = word_f32(merged);
    return shares / max_f32(merged, 0.5);
}

// The slab is free by then.
fn shares_of(result: Matrix, row: i32) -> vec2<f32> { return column_slab[row].xy; }

fn add_stretch(stretch: vec2<i32>) {
    var sums = Sums();
    var greatest: PerRow;
    /*{EACH i OF DOWN}*/ greatest[i] = vec4(minus_infinity());
    // Of this thread's columns alone, until the end.
    var totals = PerRow();

    for (var left = stretch.x; left < stretch.y; left += COLUMNS) {
        if !enter_tile(left) {
            continue;
        }
        var tile = dots(QUERIES, KEYS, left);
        var raised = greatest;
        if has_rows() {
            /*{EACH i OF DOWN}*/ /*{EACH j OF QUAD}*/ /*{EACH row OF QUAD}*/ tile[i][j][row] = score_of(tile[i][j][row], pair_of(i, row, j));
            /*{EACH i OF DOWN}*/ /*{EACH j OF QUAD}*/ raised[i] = max(raised[i], tile[i][j]);
        }
        raised = across_rows(raised, true);
        if has_rows() {
            var decay: PerRow;
            /*{EACH i OF DOWN}*/ decay[i] = exp(greatest[i] - shift_of(raised[i])); totals[i] *= decay[i];
            /*{EACH i OF DOWN}*/ /*{EACH row OF QUAD}*/ /*{EACH strip OF STRIPS}*/ sums[4 * i + row][strip] *= decay[i][row];
            /*{EACH i OF DOWN}*/ /*{EACH j OF QUAD}*/ tile[i][j] = exp(tile[i][j] - shift_of(raised[i])); totals[i] += tile[i][j];
            if HAS_DROPOUT {
                /*{EACH i OF DOWN}*/ /*{EACH j OF QUAD}*/ /*{EACH row OF QUAD}*/ tile[i][j][row] *= kept(pair_of(i, row, j));
            }
        }
        greatest = raised;
        add_weighted(&sums, tile, VALUES, vec2(left, stretch.y));
    }

    // The n-th thread across finishes the n-th of the rows that they share.
    totals = across_rows(totals, false);
    var own = vec2<f32>();
    /*{EACH i OF DOWN}*/ /*{EACH row OF QUAD}*/ own = select(own, vec2(greatest[i][row], totals[i][row]), across == 4 * i + row);
    let row = row_of(across / 4, across % 4);
    if across < 4 * DOWN && top + row < count_of(false) {
        column_slab[row] = merge(row, own.x, own.y).xyxy;
    }
    workgroupBarrier();
    write_result(OUTPUT, sums);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let sweep = begin(workgroup_of(id), index);
    // Rows that see nothing have results too.
    for (var start = sweep.x; start == sweep.x || start < sweep.y; start += STRETCH) {
        add_stretch(enter_stretch(sweep, start));
    }
}
