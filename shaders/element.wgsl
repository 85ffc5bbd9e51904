// The fused expression at one point of a loop nest.

const RESULTS = 2;
const TERMS = 3;

struct Element {
    value: u32,
    // Where in `memory0` the value belongs.
    address: i32,
    // False if the point indexes a piece that another launch binds.
    live: bool,
}

// `result` counts along the parallel axes, and `term` along the serial ones.
fn element(result: i32, term: i32) -> Element {
    /*{EXPRESSION}*/
    return Element(value, address, live);
}

const IDENTITY = /*{IDENTITY}*/;

fn combine(a: u32, b: u32) -> u32 {
    return /*{COMBINE}*/;
}
