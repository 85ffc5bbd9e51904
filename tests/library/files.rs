//! Safetensors files as they really come.

use std::path::Path;

use serde_json::json;
use tightrope::io::Safetensors;
use tightrope::nn::Linear;
use tightrope::{Device, ErrorKind};

use crate::support::*;

/// A name, a type, a shape and the bytes.
pub type Entry = (String, &'static str, Vec<usize>, Vec<u8>);

pub fn f32_entry(name: &str, shape: &[usize], data: &[f32]) -> Entry {
    (name.into(), "F32", shape.to_vec(), data.iter().flat_map(|x| x.to_le_bytes()).collect())
}

/// Writes a file whose header has an odd length, so that none of its data is aligned.
pub fn write_safetensors(path: &Path, entries: &[Entry]) {
    let (mut header, mut data) = (serde_json::Map::new(), Vec::<u8>::new());
    for (name, dtype, shape, bytes) in entries {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(
            name.clone(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }),
        );
        data.extend(bytes);
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len() | 1, b' ');
    std::fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
        .unwrap();
}

#[test]
fn misaligned_scalar_empty_and_narrow_tensors_load_exactly() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let long: Vec<f32> = (0..1000).map(|n| n as f32 / 7.0).collect();
    write_safetensors(
        file.path(),
        &[
            f32_entry("scalar", &[], &[0.1]),
            f32_entry("empty", &[0, 3], &[]),
            f32_entry("long", &[10, 100], &long),
            ("half".into(), "F16", vec![2], vec![0x00, 0x3c, 0x00, 0xc1]),
            ("brain".into(), "BF16", vec![1], vec![0x20, 0x40]),
            ("count".into(), "I64", vec![], (-5i64).to_le_bytes().to_vec()),
            ("huge".into(), "I64", vec![], (1i64 << 40).to_le_bytes().to_vec()),
        ],
    );
    let weights = Safetensors::open(file.path()).unwrap();
    for device in devices() {
        let load = |name| weights.tensor(&device, name).unwrap().eval();
        let expected = [
            ("scalar", &[0.1][..]),
            ("empty", &[]),
            ("long", &long),
            ("half", &[1.0, -2.5]),
            ("brain", &[2.5]),
        ];
        for (name, data) in expected {
            assert_eq!(values(&load(name).unwrap()), data, "{name}");
        }
        assert_eq!(load("empty").unwrap().shape(), [0, 3]);
        assert_eq!(load("count").unwrap().item::<i32>().unwrap(), -5);
        assert!(load("huge").unwrap_err().to_string().contains("`huge` does not fit in i32"));
    }
}

#[test]
fn a_file_cut_short_anywhere_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_safetensors(file.path(), &[f32_entry("x", &[3], &[1.0, 2.0, 3.0])]);
    let opened_whole = Safetensors::open(file.path()).unwrap();
    for len in (0..file.as_file().metadata().unwrap().len()).rev() {
        file.as_file().set_len(len).unwrap();
        assert!(Safetensors::open(file.path()).unwrap_err().to_string().contains("cut short"));
    }
    let error = opened_whole.tensor(&Device::cpu(), "x").unwrap().eval().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
}

#[test]
fn weights_that_do_not_fit_the_model_change_none_of_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_safetensors(
        file.path(),
        &[f32_entry("weight", &[1, 1], &[7.0]), f32_entry("bias", &[2], &[0.0; 2])],
    );
    let (weights, layer) =
        (Safetensors::open(file.path()).unwrap(), Linear::new(&Device::cpu(), 1, 1));
    let message = |prefix| weights.load_into(&layer, prefix).unwrap_err().to_string();
    assert!(message("").ends_with("`bias` is f32[2], but the model needs f32[1]"));
    assert!(message("head.").ends_with("there is no tensor `head.weight`"));
    assert_ne!(values(&layer.weight.tensor()), [7.0]);
}
