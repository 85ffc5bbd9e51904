//! Known cards, devices that only plan for one, and predicted times.

use std::collections::HashSet;

use tightrope::optim::AdamW;
use tightrope::{
    Bytes, Card, DType, Device, DeviceBuilder, DeviceKind, ErrorKind, Offload, Plan, Tensor,
};

use crate::support::tiny::{TIGHT, Tiny};
use crate::support::*;

fn for_card(name: &str) -> DeviceBuilder {
    Device::builder().card(name.parse().unwrap())
}

fn input(device: &Device, shape: [usize; 2]) -> Tensor {
    Tensor::from_fn(device, shape, |_| 1.0)
}

fn product(builder: DeviceBuilder, side: usize, dtype: DType) -> Plan {
    let device = builder.open().unwrap();
    let x = input(&device, [side; 2]).cast(dtype);
    device.plan([&x.matmul(&x)]).unwrap()
}

/// A pass over 1 GiB that does next to no arithmetic.
fn negation(builder: DeviceBuilder) -> Plan {
    let device = builder.open().unwrap();
    device.plan([&-input(&device, [1 << 14; 2])]).unwrap()
}

#[track_caller]
fn assert_between(value: f64, least: f64, most: f64) {
    assert!((least..=most).contains(&value), "{value} is not between {least} and {most}");
}

#[test]
fn a_card_is_found_by_its_name_its_id_and_what_its_driver_calls_it() {
    for card in Card::ALL {
        assert_eq!([card.name(), &card.id()].map(|name| name.parse().ok()), [Some(*card); 2]);
    }
    assert_eq!(HashSet::<_>::from_iter(Card::ALL).len(), Card::ALL.len());
    for (given, name) in [
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("rtx-2080-ti", "RTX 2080 Ti"),
        ("Tesla T4", "T4"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("a100", "A100 40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
    ] {
        assert_eq!(given.parse::<Card>().unwrap().to_string(), name);
    }
}

#[test]
fn a_card_that_only_sounds_like_a_known_one_is_refused_with_the_list() {
    for name in ["", "rtx", "RTX 4070 Ti", "NVIDIA GeForce RTX 4090 Laptop GPU", "l40", "409"] {
        let error = name.parse::<Card>().unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(message.contains(&format!("`{name}`")) && message.contains("rtx4090"), "{message}");
    }
}

#[test]
fn every_cards_figures_are_in_proportion() {
    for card in Card::ALL {
        println!("{card}");
        let (plain, memory) = (card.f32_flops_per_second(), card.memory_bytes_per_second());
        assert_between(card.usable_bytes() as f64 / card.memory_bytes() as f64, 0.8, 0.99);
        assert_between(memory / card.link_bytes_per_second(), 8.0, 80.0);
        assert_between(plain / memory, 9.0, 110.0);
        let half = card.f16_flops_per_second().unwrap();
        assert_between(half / plain, 1.95, 16.0);
        // Both came with Ampere.
        match (card.tf32_flops_per_second(), card.bf16_flops_per_second()) {
            (Some(tf32), Some(bf16)) => assert!(bf16 == half && (half / tf32 - 2.0).abs() < 0.03),
            rates => assert_eq!(rates, (None, None)),
        }
    }
}

#[test]
fn a_device_for_a_card_plans_within_its_memory_and_allocates_nothing() {
    let card: Card = "rtx3070".parse().unwrap();
    let device = Device::builder().card(card).open().unwrap();
    assert_eq!((device.kind(), device.card()), (DeviceKind::Cuda, Some(card)));
    assert_eq!(device.offload(), Offload::Host);
    assert_eq!(device.memory().budget_bytes, card.usable_bytes());

    // Its 16 GiB are twice the card's memory, and need not fit in this machine's.
    let twice = |device: &Device| device.plan([&-input(device, [1 << 16, 1 << 15])]);
    let plan = twice(&device).unwrap();
    assert!(plan.peak_bytes() <= card.usable_bytes() && plan.offloaded_bytes() >= 8 << 30);
    assert_eq!(device.counters().allocations, 0);

    let builder = || Device::builder().card(card);
    for builder in [builder().offload(Offload::None), builder().offload_cap(Bytes::gib(1))] {
        assert_eq!(twice(&builder.open().unwrap()).unwrap_err().kind(), ErrorKind::OverBudget);
    }
}

#[test]
fn a_device_for_a_card_refuses_to_run_and_can_still_plan() {
    let device = for_card("h100").open().unwrap();
    let model = Tiny::new(&device);
    let mut optimizer = AdamW::new(&model.0);
    let planned = optimizer.plan(|| model.loss(8)).unwrap().peak_bytes();
    for error in [
        optimizer.step(|| model.loss(8)).unwrap_err(),
        model.loss(8).item::<f32>().unwrap_err(),
        input(&device, [2, 2]).eval().unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("only plans for the H100"), "{error}");
    }
    assert_eq!(optimizer.plan(|| model.loss(8)).unwrap().peak_bytes(), planned);
    assert_eq!((optimizer.steps(), device.memory().peak_bytes), (0, 0));
}

#[test]
fn the_last_choice_of_a_card_or_a_kind_counts() {
    let cpu = for_card("t4").kind(DeviceKind::Cpu).open().unwrap();
    assert_eq!((cpu.card(), values(&-input(&cpu, [1, 1]))), (None, vec![-1.0]));
    let card = Device::builder().cuda(3).card("t4".parse().unwrap()).open().unwrap();
    assert_eq!(card.card().map(|card| card.name()), Some("T4"));
}

#[test]
fn no_prediction_beats_its_cards_peaks_and_none_is_far_behind() {
    for card in Card::ALL {
        println!("{card}");
        let builder = || Device::builder().card(*card);
        let plan = product(builder(), 8192, DType::F32);
        let rate = plan.flops() as f64 / plan.predicted_seconds();
        assert_between(rate / card.f32_flops_per_second(), 0.3, 0.8);

        let rate = 2.0 * Bytes::gib(1).get() as f64 / negation(builder()).predicted_seconds();
        assert_between(rate / card.memory_bytes_per_second(), 0.25, 0.9);
    }
}

#[test]
fn tensor_cores_shorten_the_products_that_they_take() {
    let speedup = |builder: DeviceBuilder, dtype: DType| {
        let plain = product(builder.clone().tf32(false), 8192, DType::F32);
        plain.predicted_seconds() / product(builder, 8192, dtype).predicted_seconds()
    };
    assert_between(speedup(for_card("a100").tf32(true), DType::F32), 4.0, 8.0);
    assert_between(speedup(for_card("a100"), DType::BF16), 5.0, 16.0);
    assert_between(speedup(for_card("t4"), DType::F16), 3.0, 8.0);
    assert_between(speedup(for_card("t4"), DType::BF16), 0.9, 1.1);
    assert_between(speedup(for_card("t4").tf32(true), DType::F32), 1.0, 1.0);
    assert_between(speedup(for_card("a100").tf32(true).cublas(false), DType::F32), 1.0, 1.0);
}

#[test]
fn offloading_takes_the_time_of_its_link_or_its_disk() {
    let offloaded = |name: &str, tier: Offload| {
        let plan = negation(for_card(name).budget(Bytes::mib(256)).offload(tier));
        let moved = plan.uploaded_bytes() + plan.downloaded_bytes();
        assert!(moved >= 2 << 30, "{plan}");
        moved as f64 / plan.predicted_seconds()
    };
    for name in ["t4", "rtx4090", "h100"] {
        let link = name.parse::<Card>().unwrap().link_bytes_per_second();
        // Both directions can be busy at once.
        assert_between(offloaded(name, Offload::Host) / link, 0.5, 2.0);
        assert_between(offloaded(name, Offload::Disk), 0.4e9, 2e9);
    }
}

#[test]
fn a_prediction_is_repeatable_and_grows_with_the_work() {
    for &kind in kinds() {
        let seconds = |side| product(on(kind), side, DType::F32).predicted_seconds();
        assert_eq!(seconds(1024), seconds(1024));
        assert_between(seconds(4096) / seconds(2048), 5.0, 9.0);

        let [ample, tight] = [1 << 30, TIGHT].map(|room| {
            let model = Tiny::new(&offloading(kind, Offload::Disk, room));
            model.optimizer().plan(|| model.loss(24)).unwrap().predicted_seconds()
        });
        assert!(0.0 < ample && ample < tight, "{kind}: {ample} s, and {tight} s with offload");
    }
}

#[test]
fn a_summary_marks_its_time_as_an_estimate_in_a_unit_that_suits() {
    for (side, unit, scale) in [(8, "µs", 1e6), (4096, "ms", 1e3), (16384, "s", 1.0)] {
        let plan = product(for_card("t4"), side, DType::F32);
        let summary = plan.to_string();
        let line = summary.lines().find_map(|line| line.strip_prefix("estimated time "));
        let (number, rest) = line.and_then(|line| line.split_once(' ')).expect(&summary);
        assert_eq!(rest, unit);
        let printed: f64 = number.parse().unwrap();
        assert_between(printed / scale / plan.predicted_seconds(), 0.95, 1.05);
    }
}
