// One thread stores one element.

KERNEL(const Launch launch) {
    const int result = launch.workgroup() * WORKGROUP + threadIdx.x;
    if (result < launch.argument(RESULTS)) {
        const Element point = launch.element(result, 0);
        if (point.live) {
            launch.store(point.address, point.value);
        }
    }
}
