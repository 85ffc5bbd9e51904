// A quad of one access. Points past `count` repeat the last one.
fn load/*{ACCESS}*/(first: i32, step: i32, count: i32) -> Quad {
    var quad: Quad;
    // Bindings are aligned, so the address alone tells whether a vector is.
    if QUAD == 4 && step == 1 && count == 4 && (first & 3) == 0 {
        let words = /*{VECTOR}*/;
        /*{EACH point OF QUAD}*/ quad.at[point] = words[point];
    } else {
        /*{EACH point OF QUAD}*/ let address = first + min(point, count - 1) * step; quad.at[point] = /*{WORD}*/;
    }
    return quad;
}
