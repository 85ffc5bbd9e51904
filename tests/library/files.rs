//! Safetensors files as they really come.

use std::path::Path;

use serde_json::json;
use tightrope::io::Safetensors;
use tightrope::nn::{BatchNorm, Linear, Lora, LoraConfig, Module};
use tightrope::optim::AdamW;
use tightrope::{DType, Device, ErrorKind, Offload, Tensor};

use crate::support::*;

/// A name, a type, a shape and the bytes.
type Entry = (String, &'static str, Vec<usize>, Vec<u8>);

fn f32_entry(name: &str, shape: &[usize], data: &[f32]) -> Entry {
    (name.into(), "F32", shape.to_vec(), data.iter().flat_map(|x| x.to_le_bytes()).collect())
}

/// Writes a file whose header has an odd length, so that none of its data is aligned.
fn write_safetensors(path: &Path, entries: &[Entry]) {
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
            assert_eq!(values(&load(name).unwrap().cast(DType::F32)), data, "{name}");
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
    let message = |prefix| weights.load_part(&layer, prefix).unwrap_err().to_string();
    assert!(message("").ends_with("`bias` is f32[2], but the model needs f32[1]"));
    assert!(message("head.").ends_with("there is no tensor `head.weight`"));
    assert_ne!(values(&layer.weight.tensor()), [7.0]);
}

#[test]
fn a_larger_models_file_loads_only_as_a_part() {
    let (device, file) = (Device::cpu(), tempfile::NamedTempFile::new().unwrap());
    let [deep, shallow] =
        [2, 1].map(|depth| Vec::from_iter((0..depth).map(|_| Linear::new(&device, 2, 2))));
    Safetensors::save_module(file.path(), &deep).unwrap();
    let (weights, before) =
        (Safetensors::open(file.path()).unwrap(), values(&shallow[0].weight.tensor()));
    let message = weights.load_into(&shallow).unwrap_err().to_string();
    assert!(message.ends_with("the model has no place for `1.bias`"), "{message}");
    assert_eq!(values(&shallow[0].weight.tensor()), before);
    weights.load_part(&shallow[0], "1.").unwrap();
    assert_eq!(values(&shallow[0].weight.tensor()), values(&deep[1].weight.tensor()));
}

#[test]
fn saved_tensors_of_every_type_come_back_exactly() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for device in devices() {
        let counts = Tensor::arange(&device, -300..301);
        let tensors = [
            ("flags", counts.gt(7)),
            ("floats", (&counts / 7.0).reshape([601, 1]).t()),
            ("brain", counts.cast(DType::BF16)),
            ("half", counts.cast(DType::F16)),
            ("counts", counts),
            ("scalar", Tensor::scalar(&device, f32::NEG_INFINITY)),
            ("empty", Tensor::zeros(&device, [0, 3])),
        ];
        let named = tensors.clone().map(|(name, tensor)| (name.to_owned(), tensor));
        Safetensors::save(file.path(), named, &[("note", "é")]).unwrap();
        let saved = Safetensors::open(file.path()).unwrap();
        assert_eq!(saved.metadata("note"), Some("é"));
        for (name, tensor) in tensors {
            let loaded = saved.tensor(&device, name).unwrap();
            assert_eq!((loaded.shape(), loaded.dtype()), (tensor.shape(), tensor.dtype()));
            assert_eq!(values(&(loaded * 1.0)), values(&(tensor * 1.0)), "{name}");
        }
    }
}

#[test]
fn tied_weights_survive_a_save_and_a_load() {
    let (device, file) = (Device::cpu(), tempfile::NamedTempFile::new().unwrap());
    let tied = || {
        let first = Linear::new(&device, 2, 1).without_bias();
        [Linear::from_weight(first.weight.clone()), first]
    };
    let (saved, loaded) = (tied(), tied());
    let load = || Safetensors::open(file.path())?.load_into(&loaded);
    Safetensors::save_module(file.path(), &saved).and_then(|()| load()).unwrap();
    assert_eq!(Safetensors::open(file.path()).unwrap().names(), ["0.weight"]);
    assert_eq!(values(&loaded[1].weight.tensor()), values(&saved[0].weight.tensor()));
    assert_eq!(loaded.params().len(), 1);

    let entry = |name, last| f32_entry(name, &[1, 2], &[1.0, last]);
    for entries in
        [&[entry("1.weight", 2.0)][..], &[entry("0.weight", 2.0), entry("1.weight", 2.0)]]
    {
        write_safetensors(file.path(), entries);
        load().unwrap();
        assert_eq!(values(&loaded[0].weight.tensor()), [1.0, 2.0]);
    }
    write_safetensors(file.path(), &[entry("0.weight", 2.0), entry("1.weight", 3.0)]);
    assert!(load().unwrap_err().to_string().contains("differ, but the model ties them"));
}

#[test]
fn saving_takes_none_of_the_budget_and_may_replace_the_file_it_reads() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for &kind in kinds() {
        let device = offloading(kind, Offload::Disk, 16 << 10);
        let layer = Linear::new(&device, 100, 100);
        let expected = values(&layer.weight.tensor());
        values(&layer.forward(&Tensor::ones(&device, [1, 100])));
        for _ in 0..2 {
            let allocations = device.counters().allocations;
            Safetensors::save_module(file.path(), &layer).unwrap();
            assert_eq!(device.counters().allocations, allocations);
            Safetensors::open(file.path()).unwrap().load_into(&layer).unwrap();
        }
        assert_eq!(values(&layer.weight.tensor()), expected);
    }
}

#[test]
fn a_save_that_fails_leaves_the_old_file_and_nothing_else() {
    let (device, folder) = (Device::cpu(), tempfile::tempdir().unwrap());
    let path = folder.path().join("weights");
    std::fs::write(&path, "old").unwrap();
    let good = Tensor::ones(&device, [2]);
    let bad = good.index_select(0, &integers(&device, &[5], [1]));
    for (name, tensor, cause) in [("b", bad, "out of range"), ("a", good.clone(), "used twice")] {
        let error =
            Safetensors::save(&path, [("a".into(), good.clone()), (name.into(), tensor)], &[]);
        assert!(error.unwrap_err().to_string().contains(cause));
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn shards_are_found_by_their_index_and_only_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    for (file, name, value) in [("1", "a", 1.0), ("2", "b", 2.0), ("3", "a", 3.0)] {
        write_safetensors(&folder.path().join(file), &[f32_entry(name, &[], &[value])]);
    }
    let open = |second: &str| {
        let index = folder.path().join("model.safetensors.index.json");
        std::fs::write(&index, json!({ "weight_map": { "a": "1", "b": second } }).to_string())
            .unwrap();
        Safetensors::open(index)
    };
    let weights = open("2").unwrap();
    assert_eq!(
        ["a", "b"].map(|name| values(&weights.tensor(&Device::cpu(), name).unwrap())[0]),
        [1.0, 2.0]
    );
    let absolute = folder.path().join("2");
    for (second, cause) in [
        ("1", "`b` is not in 1"),
        ("3", "`a` is in two shards"),
        ("4", "cannot read"),
        ("../2", "is not a file beside the index"),
        ("..\\2", "is not a file beside the index"),
        (absolute.to_str().unwrap(), "is not a file beside the index"),
    ] {
        assert!(open(second).unwrap_err().to_string().contains(cause), "{second}");
    }
}

#[test]
fn only_frozen_weights_stay_in_16_bits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (device, dtype) in devices().zip([DType::BF16, DType::F16].into_iter().cycle()) {
        let model = (Linear::new(&device, 3, 3), BatchNorm::new(&device, 3));
        let narrowed = model
            .named_params()
            .into_iter()
            .map(|(name, param)| (name, param.tensor().cast(dtype)));
        Safetensors::save(file.path(), narrowed, &[]).unwrap();
        let x = Tensor::arange(&device, 0..6).reshape([2, 3]).sin();
        let loss = || model.1.forward(&model.0.forward(&x)).exp().sum(..);
        let dtypes =
            || model.params().iter().map(|param| param.tensor().dtype()).collect::<Vec<_>>();

        let weights = Safetensors::open(file.path()).unwrap();
        weights.load_into(&model).unwrap();
        let expected = values(&loss());
        assert_eq!(dtypes(), [DType::F32; 6]);
        model.freeze();
        weights.load_into(&model).unwrap();
        assert_eq!(dtypes(), [dtype, dtype, dtype, dtype, DType::F32, DType::F32]);
        assert_close(&values(&loss()), &expected, 1e-6);

        model.0.unfreeze();
        model.1.bias.set_trainable(true);
        let mut optimizer = AdamW::new(&model).lr(0.5);
        assert!(optimizer.step(loss).unwrap_err().to_string().contains("`1.bias`"));
        model.1.bias.unfreeze();
        assert_close(&values(&optimizer.step(loss).unwrap()), &expected, 1e-6);
        assert_eq!(dtypes()[..4], [DType::F32, DType::F32, dtype, DType::F32]);
        assert_close(&values(&model.1.bias.tensor()), &[-0.5; 3], 1e-6);
    }
}

#[test]
fn frozen_weights_under_an_adapter_stream_from_their_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let model = |device: &Device| [(); 4].map(|()| Linear::new(device, 96, 96));
    let stored = model(&Device::cpu()).named_params().into_iter();
    Safetensors::save(
        file.path(),
        stored.map(|(name, param)| (name, param.tensor().cast(DType::BF16))),
        &[],
    )
    .unwrap();
    let train = |device: &Device| {
        let (model, x) = (model(device), Tensor::ones(device, [1, 96]));
        model.freeze();
        Safetensors::open(file.path()).unwrap().load_into(&model).unwrap();
        let mut optimizer = AdamW::new(&Lora::attach(&model, LoraConfig::new(1)).unwrap()).lr(0.01);
        let loss =
            || model.iter().fold(x.clone(), |x, layer| layer.forward(&x).tanh()).square().sum(..);
        let losses = [(); 3].map(|()| optimizer.step(loss).unwrap().item::<f32>().unwrap());
        (losses, device.memory().offloaded_bytes)
    };
    let (expected, _) = train(&Device::cpu());
    for &kind in kinds() {
        let (losses, offloaded_bytes) = train(&offloading(kind, Offload::Disk, 48 << 10));
        assert_close(&losses, &expected, 1e-4);
        assert!(offloaded_bytes < 2 * 96 * 96, "{offloaded_bytes} bytes hold a weight");
    }
}

#[test]
fn the_adapter_of_a_lone_layer_loads_again() {
    let (device, folder) = (Device::cpu(), tempfile::tempdir().unwrap());
    let [saved, fresh] = [(); 2].map(|()| Linear::new(&device, 3, 2));
    let saved = Lora::attach(&saved, LoraConfig::new(1)).unwrap();
    saved.save(folder.path(), "base").unwrap();
    let weights = Safetensors::open(folder.path().join("adapter_model.safetensors")).unwrap();
    let loaded = Lora::load(&fresh, folder.path().join("adapter_config.json"), &weights).unwrap();
    assert_eq!(values(&loaded.params()[0].tensor()), values(&saved.params()[0].tensor()));
}

#[cfg(unix)]
#[test]
fn a_save_leaves_a_private_file_private_and_a_pipe_a_pipe() {
    use std::fs;
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};

    let (folder, model) = (tempfile::tempdir().unwrap(), Linear::new(&Device::cpu(), 2, 2));
    let [file, pipe] = ["file", "pipe"].map(|name| folder.path().join(name));
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    Safetensors::save_module(&file, &model).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        || fs::read(pipe).unwrap()
    });
    Safetensors::save_module(&pipe, &model).unwrap();
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), fs::read(&file).unwrap());
}
