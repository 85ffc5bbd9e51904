//! Plans and runs in the user's terms: lines, holders, refusals and traces.

use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::nn::{Linear, Module};
use tightrope::optim::AdamW;
use tightrope::trace::{Arrival, Departure, EventKind, Phase, Purpose, Source, Trace};
use tightrope::{
    Device, DeviceKind, Effect, Hint, Offload, Param, Plan, Role, Step, Tensor, grad, scope,
};

use crate::support::{assert_close, kinds, offloading, on, values, with_budget};

fn data(device: &Device, shape: [usize; 2]) -> Tensor {
    Tensor::from_fn(device, shape, |at| (at * 37 % 101) as f32 / 101.0 - 0.5)
}

fn layers(device: &Device) -> Vec<Linear> {
    (0..6).map(|_| Linear::new(device, 32, 32)).collect()
}

fn loss(layers: &[Linear], x: &Tensor) -> Tensor {
    let forward = |x: Tensor, (n, layer): (usize, &Linear)| {
        scope(format_args!("layer {n}"), || scope("dense", || layer.forward(&x)).tanh())
    };
    layers.iter().enumerate().fold(x.clone(), forward).square().mean(..)
}

/// A trace is sound if it survives its own format, and no two of its buffers ever share a byte.
#[track_caller]
pub fn assert_sound(trace: &Trace) {
    let mut json = Vec::new();
    trace.write(&mut json).unwrap();
    assert_eq!(&Trace::from_json(&json).unwrap(), trace);
    let mut buffers = Vec::from_iter(&trace.buffers);
    buffers.sort_by_key(|buffer| (buffer.segment, buffer.start));
    for (at, a) in buffers.iter().enumerate() {
        for b in buffers[at + 1..].iter().take_while(|b| b.segment == a.segment && b.start < a.end)
        {
            assert!(
                a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset,
                "{a:?} {b:?}"
            );
        }
    }
    let reserved = trace.reserved_bytes();
    for step in trace.steps.iter().filter(|step| step.start < step.end) {
        assert_eq!(reserved[step.start], step.planned_bytes);
    }
}

#[test]
fn each_line_is_a_view_or_fused_or_allocates_with_a_reason() {
    let device = Device::cpu();
    let first = line!();
    let x = Tensor::from_fn(&device, [64, 32], |_| 1.0);
    let turned = x.t();
    let squashed = x.tanh();
    let product = turned.matmul(&squashed);
    let raised = product.exp();
    let again = product.exp();
    let total = (raised + again).sum(..);

    let plan = device.plan([&total]).unwrap();
    let lines = plan.lines();
    let summary: Vec<_> = lines.iter().map(|l| (l.site.line - first, l.effect, l.bytes)).collect();
    let expected = [
        (1, Effect::Allocates, 8192),
        (2, Effect::View, 0),
        (3, Effect::Allocates, 8192),
        (4, Effect::Allocates, 4096),
        (5, Effect::Fused, 0),
        (6, Effect::Merged, 0),
        (7, Effect::Allocates, 4),
    ];
    assert_eq!(summary, expected, "{plan}");
    assert_eq!(lines[2].reasons, ["a product reads it, and products read only memory"]);
    let fused = format!("{}:{}: fused into sum#2", file!(), first + 5);
    assert!(plan.to_string().contains(&fused), "{plan}");
}

#[test]
fn a_gather_is_fused_although_its_indices_are_checked() {
    let device = Device::cpu();
    // So many indices are checked in two stages.
    for count in [5, 100_000] {
        let (table, index) = (data(&device, [4, 8]), Tensor::from_fn(&device, [count], |_| 3));
        let (rows, line) = (table.embedding(&index), line!());
        let plan = device.plan([&rows.exp().sum(1)]).unwrap();
        let gather = plan.lines().into_iter().find(|found| found.site.line == line).unwrap();
        assert_eq!((gather.effect, gather.bytes, gather.kernels.len()), (Effect::Fused, 0, 1));
        let trace = plan.trace();
        assert!(trace.kernels.iter().any(|kernel| kernel.name.starts_with("check#")), "{plan}");
    }
}

#[test]
fn an_update_that_does_not_read_its_parameter_is_explained() {
    let device = Device::cpu();
    let value = data(&device, [4, 4]).exp();
    let w = Param::new(data(&device, [4, 4]));
    w.name_once("w");
    let plan = Step::new(&device).update(&w, value).plan().unwrap();
    assert_accounts_for_every_byte(&plan);
    let named = plan.holders().into_iter().filter(|holder| holder.name.is_some());
    assert_eq!(named.map(|holder| holder.bytes).collect::<Vec<_>>(), [64]);
}

#[test]
fn two_operators_that_need_one_tensor_are_two_holders_of_one_buffer() {
    let device = Device::cpu();
    let [w, u, v] = [(); 3].map(|()| data(&device, [16, 16]));
    let first = line!();
    let shared = data(&device, [256, 16]).matmul(&w);
    let left = shared.matmul(&u);
    let right = shared.matmul(&v);
    let plan = device.plan(&(left * right).sum(..).grad([&u, &v]).unwrap()).unwrap();

    let trace = plan.trace();
    let turn = trace.events.iter().position(|e| e.phase == Some(Phase::Backward)).unwrap() + 1;
    let mut holders = trace.holders(turn);
    holders.retain(|holder| holder.site.as_ref().unwrap().line == first + 1);
    let [holder] = &holders[..] else { panic!("{holders:?}") };
    assert_eq!((holder.bytes, holder.role), (256 * 16 * 4, Some(Role::Activation)));
    let backward = holder.needed_by.iter().filter(|need| need.site.backward);
    let mut needs: Vec<String> = backward.map(ToString::to_string).collect();
    needs.sort();
    let expected = [2, 3].map(|n| format!("backward of matmul at {}:{}", file!(), first + n));
    assert_eq!(needs, expected);
}

#[test]
fn holders_say_what_is_kept_recomputed_or_offloaded() {
    let device = offloading(DeviceKind::Cpu, Offload::Host, 1 << 30);
    let (x, w) = (data(&device, [64, 8]), data(&device, [8, 8]));
    let hints = [Hint::Keep, Hint::Recompute, Hint::Offload];
    let step = |x: Tensor, hint| scope(format_args!("{hint:?}"), || x.matmul(&w).hint(hint)).sin();
    let loss = hints.into_iter().fold(x, step).matmul(&w).matmul(&w).square().sum(..);
    let plan = device.plan([&loss, &grad(&loss, [&w]).unwrap()[0]]).unwrap();
    assert_sound(plan.trace());

    let turn = plan.trace().events.iter().position(|e| e.phase == Some(Phase::Backward)).unwrap();
    let mut holders = plan.trace().holders(turn);
    holders.retain(|holder| holder.role == Some(Role::Activation));
    let fates = hints.map(|hint| {
        let found = holders.iter().find(|h| h.site.as_ref().unwrap().scope == format!("{hint:?}"));
        found.map(|holder| [holder.bytes, holder.dropped_bytes, holder.offloaded_bytes])
    });
    assert_eq!(fates, [[2048, 0, 0], [0, 2048, 0], [0, 0, 2048]].map(Some));
}

fn assert_accounts_for_every_byte(plan: &Plan) {
    assert_sound(plan.trace());
    let holders = plan.holders();
    let held: u64 = holders.iter().map(|holder| holder.bytes).sum();
    assert_eq!(held + plan.padding_bytes() + plan.staging_bytes(), plan.peak_bytes());
    for holder in &holders {
        let in_model = holder.site.as_ref().is_some_and(|site| site.file == file!());
        assert!(in_model && holder.reason.is_some() && holder.role.is_some(), "{holder}");
    }
}

/// The holders at the peak leave under 1% to padding, and each has a name or a line in `folder`.
fn assert_peak_is_explained(trace: &Trace, folder: &str) {
    assert_sound(trace);
    let (holders, planned) = (trace.holders(trace.peak_moment()), trace.steps[0].planned_bytes);
    let held: u64 = holders.iter().map(|holder| holder.bytes).sum();
    assert!((planned - planned / 100..=planned).contains(&held), "{held} of {planned}");
    for holder in holders {
        let file = &holder.site.as_ref().unwrap().file;
        assert!(holder.name.is_some() || file.contains(folder) || file == file!(), "{holder}");
    }
}

#[test]
fn the_peak_of_gpt2_is_explained_in_its_own_lines() {
    let device = with_budget(DeviceKind::Cpu, 1400 << 20);
    let model = Gpt2::new(&device, Gpt2Config::from_json(r#"{"n_layer": 6}"#).unwrap()).unwrap();
    let tokens = Tensor::from_fn(&device, [4, 512], |_| 0);
    let plan = AdamW::new(&model).plan(|| model.loss(&tokens, &tokens)).unwrap();
    assert_peak_is_explained(plan.trace(), "models");
}

#[cfg(feature = "cli")]
#[test]
fn the_peak_of_jasper_is_explained_in_its_own_lines() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = "bench jasper --device cpu --budget 300MiB --offload none --dry-run --trace t";
    crate::command::tightrope(folder.path(), arguments).succeeds();
    assert_peak_is_explained(&Trace::open(folder.path().join("t")).unwrap(), "workloads.rs");
}

#[test]
fn a_recording_has_each_step_as_it_was_planned() {
    for &kind in kinds() {
        let device = offloading(kind, Offload::Host, 40 << 10);
        let (model, x) = (layers(&device), data(&device, [64, 32]));
        let mut optimizer = AdamW::new(&model);
        let _unused = data(&device, [3, 3]).eval().unwrap();
        drop(optimizer.step(|| loss(&model, &x)).unwrap());
        let plan = optimizer.plan(|| loss(&model, &x)).unwrap();
        assert_accounts_for_every_byte(&plan);

        let (whole, bounded) = (device.record(), device.record().limit(1));
        for _ in 0..3 {
            drop(optimizer.step(|| loss(&model, &x)).unwrap());
        }
        let (whole, bounded, events) =
            (whole.finish(), bounded.finish(), plan.trace().events.len());
        assert_sound(&whole);
        assert_eq!((whole.source, whole.events.len()), (Source::Run, 3 * events));
        assert_eq!((bounded.events.len(), bounded.omitted_events), (events, 2 * events as u64));
        assert!(whole.steps.iter().all(|step| step.measured_bytes == Some(plan.peak_bytes())));
        for event in &whole.events {
            let is_timed = event.kernel.is_some() && kind != DeviceKind::Wgpu;
            assert_eq!(event.nanoseconds.is_some(), is_timed);
        }
        let stored = whole.events.iter().filter(|event| event.kind == EventKind::Store);
        assert_eq!(stored.filter_map(|e| e.bytes).sum::<u64>(), 3 * plan.downloaded_bytes());
        assert!(whole.segments.iter().any(|segment| segment.purpose == Purpose::Tier));
        for phase in [Phase::Forward, Phase::Backward, Phase::Update] {
            assert!(whole.events.iter().any(|event| event.phase == Some(phase)));
        }
    }
}

#[test]
fn scopes_name_forward_and_backward_and_have_peaks() {
    let device = with_budget(DeviceKind::Cpu, 300 << 10);
    let (model, x) = (layers(&device), data(&device, [256, 32]));
    let plan = AdamW::new(&model).plan(|| loss(&model, &x)).unwrap();
    assert_accounts_for_every_byte(&plan);
    let trace = plan.trace();
    assert!(trace.sites.iter().any(|site| site.backward && site.scope == "layer 3/dense"));
    assert!(trace.buffers.iter().any(|buffer| buffer.departure == Departure::Dropped));
    assert!(trace.buffers.iter().any(|buffer| buffer.arrival == Arrival::Recomputed));
    assert!(plan.holders().iter().any(|holder| holder.name.as_deref() == Some("2.weight")));
    let most = trace.requested_bytes().into_iter().max();
    assert_eq!((0..6).map(|n| trace.peak_in(&format!("layer {n}"))).max().unwrap(), most);
    assert!(trace.peak_in("layer 0/dense") <= trace.peak_in("layer 0"));
    assert_eq!(trace.peak_in("layer"), None);

    // Neither a plan nor its trace holds on to a tensor.
    drop(model[0].forward(&x).eval().unwrap());
    drop((model, x));
    assert_eq!(device.memory().live_bytes, 0);
}

#[test]
fn a_refusal_shows_the_operator_at_the_peak_and_what_would_help() {
    let device = with_budget(DeviceKind::Cpu, 32 << 10);
    let (model, x) = (layers(&device), data(&device, [64, 32]));
    let message = AdamW::new(&model).plan(|| loss(&model, &x)).unwrap_err().to_string();
    for part in
        ["at the peak, during ", file!(), "needed by", "offload, which is off", "optimizer's state"]
    {
        assert!(message.contains(part), "{part}: {message}");
    }
    assert!(!message.contains("does not use"), "{message}");
}

#[test]
fn the_unoptimised_plan_stores_everything_and_agrees() {
    let [(plain, want), (planned, got)] = [false, true].map(|optimize| {
        let device = on(DeviceKind::Cpu).optimize(optimize).open().unwrap();
        let (model, x) = (layers(&device), data(&device, [256, 32]));
        let mut optimizer = AdamW::new(&model).lr(0.01);
        let plan = optimizer.plan(|| loss(&model, &x)).unwrap();
        assert_accounts_for_every_byte(&plan);
        drop(optimizer.step(|| loss(&model, &x)).unwrap());
        (plan, values(&model.params()[0].tensor()))
    });
    assert_close(&got, &want, 1e-4);
    assert!(plain.launches() > 2 * planned.launches() && plain.peak_bytes() > planned.peak_bytes());
    assert!(plain.lines().iter().all(|line| line.effect != Effect::Fused), "{plain:#}");
}
