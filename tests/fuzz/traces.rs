//! Traces and PyTorch snapshots. One that is accepted has to answer every question, and agree with itself.

use tightrope::trace::Trace;

pub fn read_trace(input: &[u8]) -> bool {
    Trace::from_json(input).inspect(question).is_ok()
}

pub fn read_snapshot(input: &[u8]) -> bool {
    Trace::from_any(input).inspect(|traces| traces.iter().for_each(question)).is_ok()
}

fn question(trace: &Trace) {
    let mut json = Vec::new();
    trace.write(&mut json).unwrap();
    assert_eq!(&Trace::from_json(&json).unwrap(), trace);
    trace.write_perfetto(std::io::sink()).unwrap();
    assert!(trace.to_string().contains("at the peak"));

    let requested = trace.requested_bytes();
    assert!(trace.peak_in("").is_none_or(|bytes| bytes <= requested[trace.peak_moment()]));
    for moment in [0, trace.peak_moment(), trace.moments() - 1] {
        let holders = trace.holders(moment);
        assert_eq!(holders.iter().map(|holder| holder.bytes).sum::<u64>(), requested[moment]);
        assert!(holders.iter().all(|holder| format!("{holder:#}").contains(" from ")));
    }
}
