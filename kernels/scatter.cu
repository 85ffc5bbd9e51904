// One thread owns every address that its row can reach, and adds to them in order. So duplicates
// need no atomics, and their sum has the same bits every time.

KERNEL(const Launch launch) {
    const int result = launch.workgroup() * WORKGROUP + threadIdx.x;
    if (result < launch.argument(RESULTS)) {
        for (int term = 0; term < launch.argument(TERMS); term++) {
            const Element point = launch.element(result, term);
            if (point.live) {
                launch.memory0[point.address] = combine(launch.memory0[point.address], point.value);
            }
        }
    }
}
