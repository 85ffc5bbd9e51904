//! Pickles that are cut short, foreign, or made to do harm.

use serde_json::json;
use tightrope::ErrorKind;
use tightrope::trace::Trace;

use super::{event, frames, opcodes, pickle, segment, snapshot};

#[track_caller]
fn assert_refused(file: &[u8], cause: &str) {
    let error = Trace::from_any(file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains(cause), "{error}");
}

fn small() -> Vec<u8> {
    let events = [
        event("segment_map", 0, 1024, &[]),
        event("alloc", 0, 8, &["a.py:1:f"]),
        event("free_completed", 512, 8, &[]),
    ];
    pickle(&snapshot(&[segment(0, 0, 1024, &[(0, 8)])], &events))
}

#[test]
fn a_pickle_that_calls_anything_is_refused_by_name() {
    assert_refused(b"\x80\x02cbuiltins\nprint\n)R.", "would run \"builtins.print\"");
    assert_refused(b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R.", "would run \"builtins.print\"");
    assert_refused(b"\x80\x02))R.", "opcode 0x52");
}

#[test]
fn foreign_and_damaged_files_are_told_apart() {
    assert_refused(b"", "empty");
    assert_refused(b"PK\x03\x04", "torch.save");
    assert_refused(b"\x1f\x8b\x08", "gzip");
    assert_refused(b"plain text", "not a tightrope trace");
    assert_refused(&pickle(&json!({ "weights": [1] })), "no `segments`");
    assert_refused(&pickle(&json!([1, 2])), "no `segments`");
    assert_refused(&pickle(&json!({ "segments": 3 })), "`segments` is not a list");
    assert_refused(&pickle(&json!({ "segments": [{ "address": -1 }] })), "no valid `address`");
    assert_refused(&pickle(&snapshot(&[segment(0, 1, u64::MAX, &[])], &[])), "impossibly large");
    assert_refused(b"\x80\x02Nr\xff\xff\xff\x7f.", "malformed");
}

#[test]
fn every_truncation_is_named_and_no_changed_byte_panics() {
    let file = small();
    for at in 1..file.len() {
        assert_refused(&file[..at], "cut short");
        for byte in [0, 0x7f, 0xff, b'(', b'h', file[at] ^ 1] {
            let changed = [&file[..at], &[byte], &file[at + 1..]].concat();
            for trace in Trace::from_any(&changed).unwrap_or_default() {
                assert!(trace.to_string().starts_with("a PyTorch snapshot"));
            }
        }
    }
}

/// A list of `count` references to one object.
fn repeated(object: &[u8], memo: u8, count: usize) -> Vec<u8> {
    [b"](", object, &[b'q', memo], &[b'h', memo].repeat(count - 1), b"e"].concat()
}

fn dict(fields: &[(&str, &[u8])]) -> Vec<u8> {
    let entries = fields.iter().flat_map(|(key, value)| [&opcodes(&json!(key)), *value].concat());
    [b"}(", &entries.collect::<Vec<_>>()[..], b"u"].concat()
}

#[test]
fn shared_frames_are_not_multiplied() {
    // Copied out, these would be a hundred million frames.
    let stack = repeated(&opcodes(&frames(&["deep.py:1:f"])[0]), 0, 10_000);
    let [action, number] = [json!("alloc"), json!(8)].map(|value| opcodes(&value));
    let allocation =
        dict(&[("action", &action), ("addr", &number), ("size", &number), ("frames", &stack)]);
    let traces = [b"](", &repeated(&allocation, 1, 10_000)[..], b"e"].concat();
    let file =
        [b"\x80\x02", &dict(&[("segments", b"]"), ("device_traces", &traces)])[..], b"."].concat();
    let trace = &Trace::from_any(&file).unwrap()[0];
    assert_eq!((trace.events.len(), trace.sites.len()), (10_000, 10_000));
}

#[test]
fn cycles_deep_nests_and_endless_repeats_end_in_an_error() {
    assert_refused(b"\x80\x02]q\x00h\x00a.", "no `segments`");
    assert_refused(&[b"\x80\x02]", &[0x85; 200_000][..], b"."].concat(), "no `segments`");

    let number = opcodes(&json!(512));
    let blocks = repeated(&dict(&[("size", &number)]), 0, 20_000);
    let segment = dict(&[("address", &number), ("total_size", &number), ("blocks", &blocks)]);
    assert_refused(&[b"\x80\x02", &repeated(&segment, 1, 20_000)[..], b"."].concat(), "repeats");
}

#[test]
fn events_and_frames_past_their_limits_are_refused_before_they_are_made() {
    let snapshot = |events: &[u8], devices: usize| {
        let traces = repeated(events, 1, devices);
        [b"\x80\x02", &dict(&[("segments", b"]"), ("device_traces", &traces)])[..], b"."].concat()
    };
    let other = opcodes(&json!({ "action": "snapshot" }));
    let error = Trace::from_any(&snapshot(&repeated(&other, 0, 300_000), 28)).unwrap_err();
    assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("too many events"));

    let stack = repeated(&opcodes(&frames(&["deep.py:1:f"])[0]), 0, 16_385);
    let [action, number] = [json!("oom"), json!(8)].map(|value| opcodes(&value));
    let event = dict(&[("action", &action), ("size", &number), ("frames", &stack)]);
    assert_refused(&snapshot(&[b"](", &event[..], b"e"].concat(), 1), "more than 16384 frames");
}

#[test]
fn objects_and_distinct_frames_past_their_limits_are_refused() {
    // What a pickle remembers counts as its objects do, and takes less memory here.
    let objects = [b"\x80\x04N", &vec![0x94; 1 << 25][..], b"."].concat();

    // Under another outermost frame, each of a stack's frames has another caller.
    let inner = opcodes(&frames(&["deep.py:1:f"])[0]);
    let [action, number] = [json!("oom"), json!(8)].map(|value| opcodes(&value));
    let events = (0..17).flat_map(|line| {
        let outermost = opcodes(&frames(&[&format!("main.py:{line}:f")])[0]);
        let stack = [&repeated(&inner, 0, 16_000)[..], &outermost, b"a"].concat();
        dict(&[("action", &action), ("size", &number), ("frames", &stack)])
    });
    let traces = [b"](](", &Vec::from_iter(events)[..], b"ee"].concat();
    let stacks =
        [b"\x80\x02", &dict(&[("segments", b"]"), ("device_traces", &traces)])[..], b"."].concat();

    for (file, cause) in [(objects, "too many objects"), (stacks, "too many different stack")] {
        let error = Trace::from_any(&file).unwrap_err();
        assert!(
            error.kind() == ErrorKind::TooLarge && error.to_string().contains(cause),
            "{error}"
        );
    }
}
