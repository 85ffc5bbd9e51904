// A thread's place in its workgroup, on a device whose subgroups can pass words between threads.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) member: u32,
}

// How many threads in a row can `shuffle_down`. Nothing promises that subgroups are full.
fn shuffle_width(at: Invocation) -> i32 { return select(1, i32(at.size), at.subgroups * at.size == WORKGROUP); }

// Nor that they follow the local index.
fn thread_of(at: Invocation) -> i32 { return i32(select(at.index, at.subgroup * at.size + at.member, shuffle_width(at) > 1)); }

fn shuffle_down(word: u32, distance: i32) -> u32 { return subgroupShuffleDown(word, u32(distance)); }
