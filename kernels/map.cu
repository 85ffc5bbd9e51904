// One thread stores four elements.

KERNEL(const Launch launch) {
    const int result = launch.workgroup() * WORKGROUP + threadIdx.x;
    if (result >= launch.argument(RESULTS)) return;
    const Points p = launch.points(result, 0);
    const int live = p.live[0] + p.live[1] + p.live[2] + p.live[3];
    if (is_vector(p.address[0], p.address[1] - p.address[0], live)) {
        /*{RESULT_LAYOUT}*/::set_vector(launch.memory0, p.address[0], p.values);
    } else {
        EACH(point) if (p.live[point]) launch.store(p.address[point], p.values.at[point]);
    }
}
