fn set_/*{NAME}*/(at: u32, value: /*{TYPE}*/) {
    if at < /*{NAME}*/_len() { tightrope_memory/*{BINDING}*/[at] = bitcast<u32>(value); }
}
