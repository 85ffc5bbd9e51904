//! PyTorch snapshots and reports. The page itself is tested in a browser, by `web-demo/tests`.

#[cfg(feature = "cli")]
mod command;
mod hostile;
mod snapshots;

use serde_json::{Value, json};
use tightrope::trace::Trace;

/// A value as Python's `pickle.dumps(value, 2)` would write it, had it no memo.
fn pickle(value: &Value) -> Vec<u8> {
    [&b"\x80\x02"[..], &opcodes(value), b"."].concat()
}

fn opcodes(value: &Value) -> Vec<u8> {
    let text =
        |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    match value {
        Value::Null | Value::Bool(_) => b"N".to_vec(),
        Value::Number(number) => {
            [b"\x8a\x09", &number.as_i128().unwrap().to_le_bytes()[..9]].concat()
        }
        Value::String(string) => text(string),
        Value::Array(items) => {
            [b"](", &items.iter().flat_map(opcodes).collect::<Vec<_>>()[..], b"e"].concat()
        }
        Value::Object(fields) => {
            let entries =
                fields.iter().flat_map(|(key, value)| [text(key), opcodes(value)].concat());
            [b"}(", &entries.collect::<Vec<_>>()[..], b"u"].concat()
        }
    }
}

/// Frames from `file:line:function`, innermost first.
fn frames(stack: &[&str]) -> Value {
    let frame = |text: &&str| {
        let [file, line, name] = Vec::from_iter(text.splitn(3, ':'))[..] else { panic!("{text}") };
        json!({ "filename": file, "line": line.parse::<u32>().unwrap(), "name": name })
    };
    stack.iter().map(frame).collect()
}

fn event(action: &str, address: u64, size: u64, stack: &[&str]) -> Value {
    json!({ "action": action, "addr": address, "size": size, "stream": 0, "frames": frames(stack) })
}

/// A segment with active blocks, given by address and requested size.
fn segment(device: u64, address: u64, size: u64, active: &[(u64, u64)]) -> Value {
    let block = |&(address, requested): &(u64, u64)| {
        json!({
            "address": address, "size": requested.next_multiple_of(512),
            "requested_size": requested, "state": "active_allocated", "frames": [],
        })
    };
    let blocks = Vec::from_iter(active.iter().map(block));
    json!({ "device": device, "address": address, "total_size": size, "blocks": blocks })
}

fn snapshot(segments: &[Value], events: &[Value]) -> Value {
    json!({ "segments": segments, "device_traces": [events] })
}

/// The one trace of a snapshot, which must also survive being saved.
fn read(snapshot: &Value) -> Trace {
    let [trace] = <[Trace; 1]>::try_from(Trace::from_any(&pickle(snapshot)).unwrap()).unwrap();
    let mut json = Vec::new();
    trace.write(&mut json).unwrap();
    assert_eq!(Trace::from_json(&json).unwrap(), trace);
    trace
}
