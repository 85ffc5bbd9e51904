// Stands in for `subgroups.wgsl`. Every word then passes through workgroup memory.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
}

fn shuffle_width(at: Invocation) -> i32 { return 1; }
fn thread_of(at: Invocation) -> i32 { return i32(at.index); }
fn shuffle_down(word: u32, distance: i32) -> u32 { return word; }
