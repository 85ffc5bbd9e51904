fn /*{NAME}*/_len() -> u32 { return tightrope_argument(/*{PORT}*/u, 1u); }

fn /*{NAME}*/_size(axis: u32) -> u32 { return tightrope_argument(/*{PORT}*/u, 2u + min(axis, 5u)); }

fn get_/*{NAME}*/(at: u32) -> /*{TYPE}*/ {
    if at >= /*{NAME}*/_len() { return 0; }
    return bitcast</*{TYPE}*/>(tightrope_memory/*{BINDING}*/[tightrope_argument(/*{PORT}*/u, 0u) + at]);
}
