// A power of two of threads, the lanes, share each result. They are neighbours when the terms are
// contiguous, and far apart when the results are, so that loads coalesce either way.

constexpr int LANES = 4;
constexpr int LANES_ARE_ADJACENT = 5;

KERNEL(const Launch launch) {
    __shared__ unsigned totals[WORKGROUP];

    const int thread = threadIdx.x;
    const int lanes = launch.argument(LANES);
    const int rows = WORKGROUP / lanes;
    const bool adjacent = launch.argument(LANES_ARE_ADJACENT);
    const int lane = adjacent ? thread % lanes : thread / rows;
    const int result = launch.workgroup() * rows + (adjacent ? thread / lanes : thread % rows);
    const bool has_result = result < launch.argument(RESULTS);

    unsigned total = IDENTITY;
    if (has_result) {
        for (int term = lane; term < launch.argument(TERMS); term += lanes) {
            const Element point = launch.element(result, term);
            total = combine(total, point.live ? point.value : IDENTITY);
        }
    }

    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        // The upper half hands over to the lower, whose slots nobody has read yet.
        if (lane >= distance && lane < 2 * distance) {
            totals[thread] = total;
        }
        __syncthreads();
        if (lane < distance) {
            total = combine(total, totals[thread + distance * (adjacent ? 1 : rows)]);
        }
    }

    if (has_result && lane == 0) {
        unsigned& stored = launch.memory0[launch.element(result, 0).address];
        stored = launch.argument(ACCUMULATE) ? combine(stored, total) : total;
    }
}
